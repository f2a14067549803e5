"""From stock Nova with running servers to the plugin and back, by adopt's own commands."""

import dataclasses
import json
import shlex

from nvlink_sched.model import specs, traits
from nvlink_sched.sandbox import cloud, configs, options
from tests.sandbox import base

IDS = {"vendor_id": "10de", "product_id": "2330"}
PF = {"device_type": "type-PF"}


def lines(key, *entries):
    return "".join(f"{key} = {json.dumps(entry)}\n" for entry in entries)


class Story(base.SandboxTestCase):
    def setUp(self):
        super().setUp()
        self.files = self.sandbox.layout
        self.adopted = self.files.root.parent / "adopted.yaml"
        self.confs = (
            "--controller",
            self.files.nova_conf(),
            "--computes",
            self.files.root / "hosts",
        )

    def plan(self, exits):
        words = (self.files.topology, *self.confs, "-o", self.adopted)
        return self.nvlink_json("adopt", *words, exits=exits)

    def follow(self, steps, *actions):
        """Do as an operator would, for the steps of some kinds."""
        for step in (step for step in steps if step["action"] in actions):
            done = self.run_program(*shlex.split(step["command"]))
            if step["action"] == "compute":
                self.sandbox.write_nova_conf(step["where"], done.stdout)
                self.run_plain_compute(False, step["where"])
            elif step["action"] == "controller":
                self.sandbox.write_nova_conf(None, done.stdout)
                configs.write_paste(self.files, middleware=True)
                self.sandbox.restart(*cloud.CONTROLLERS)

    def follow_doctor(self, *command, left=()):
        """Adopting leaves flavors' guests as they were. doctor says how to make those work."""

        def findings(exits):
            return json.loads(self.run_program(*command, "-f", "json", exits=exits).stdout)

        of_flavors = [each for each in findings(1) if each["check"] not in left]
        checks = {finding["check"] for finding in of_flavors}
        self.assertEqual({"flavor-address-bits", "flavor-machine-type"}, checks)
        for finding in of_flavors:
            self.openstack(*shlex.split(finding["remedy"])[1:])
        self.assertEqual(list(left), [each["check"] for each in findings(int(bool(left)))])

    def run_plain_compute(self, plain, host):
        state = self.sandbox.state
        state.plain_hosts = [name for name in state.plain_hosts if name != host] + [host] * plain
        self.files.save(state)
        self.sandbox.restart(cloud.compute(host))

    def migrate(self, server):
        self.admin.compute.migrate_server(server)
        self.wait(server, "VERIFY_RESIZE")
        self.admin.compute.confirm_server_resize(server)
        self.wait(server)

    def watch(self, *servers):
        """What a restart, a move or a reboot of a guest would change."""
        actions = self.admin.compute.server_actions
        return [(self.guest(self.wait(s)), [a.action for a in actions(s)]) for s in servers]


@dataclasses.dataclass(frozen=True)
class ByHand(options.Options):
    """A flavor for each pair: by trait on hgx-1 and by class on hgx-2."""

    def nova_text(self, host=None):
        pairs = range(4)
        # This has the alias h100, by ids: the name that rendering would otherwise choose.
        text = super().nova_text()
        text += "\n[pci]\n" + lines(
            "alias",
            {"name": "gpu", **IDS, **PF},
            *({"name": f"pair{n}", **IDS, **PF, "traits": f"NVLINK_PAIR_{n}"} for n in pairs),
            *({"name": f"set{n}", **PF, "resource_class": f"SET_{n}"} for n in pairs),
        )
        if host is None:
            return text
        # Pairs 0 and 1 have no NVLink between them.
        number = {0: 0, 1: 0, 2: 1, 3: 1, 4: 2, 5: 3, 6: 2, 7: 3}
        key, prefix = ("traits", "NVLINK_PAIR") if host == "hgx-1" else ("resource_class", "SET")
        gpus = self.topology.kind_of(host).gpus
        entries = ({"address": gpu.address, key: f"{prefix}_{number[gpu.index]}"} for gpu in gpus)
        return text + "report_in_placement = true\n" + lines("device_spec", *entries)


class TestAdoptAndLeave(Story):
    options = ByHand(stock=True)

    def test_in_and_out(self):
        for alias in ("gpu", "pair0", "pair1", "pair3", "set2"):
            self.create_flavor(alias, f"{alias}:2")
        split, whole = self.boot("pair0", name="split"), self.boot("pair3", name="whole")
        by_class = self.boot("set2", name="by-class")
        self.assertEqual([[0, 1], [5, 7], [4, 6]], list(map(self.gpus, (split, whole, by_class))))
        before = self.watch(split, whole, by_class)

        steps = self.plan(exits=1)
        found = [(step["action"], step["where"]) for step in steps]
        self.assertEqual([("wait", "hgx-2"), ("split", f"server split ({split.id})")], found[-2:])
        self.follow(steps, "compute", "controller", "flavor")
        self.assertEqual(before, self.watch(split, whole, by_class))
        self.assertEqual(["wait", "split"], [step["action"] for step in self.plan(exits=1)])

        # An old flavor lands on a group, or is refused with the reason.
        placed = self.boot("gpu", cloud=base.ALICE)
        self.assertEqual([4, 6], self.gpus(placed))
        self.assertRefusedAtOnce("pair1", "The largest free group has 1.")
        self.delete(placed, by_class)

        self.convert_emptied_host()
        self.mend(split)
        self.assertEqual([], self.plan(exits=0))
        self.follow_doctor("nvlink-sched", "doctor", self.adopted, *self.confs)
        self.leave(whole, split)

    def assertRefusedAtOnce(self, flavor, words):
        create = ("server", "create", "--image", "sandbox", "--flavor", flavor, "refused")
        self.assertIn(words, self.openstack(*create, cloud=base.ALICE, exits=1).stderr)
        self.assertIsNone(self.connections[base.ALICE].compute.find_server("refused"))
        listed = self.openstack(
            "nvlink", "availability", flavor, "-f", "json", cloud=base.ALICE, exits=1
        )
        (row,) = json.loads(listed.stdout)
        self.assertEqual((flavor, "h100", 2, False), tuple(row.values())[:4])
        self.assertIn(words, row["reason"])

    def convert_emptied_host(self):
        steps = self.plan(exits=1)
        (step,) = (step for step in steps if step["action"] == "compute")
        self.assertIn("delete their device_spec lines", step["detail"])
        conf = self.files.nova_conf("hgx-2")
        kept = (line for line in conf.read_text().splitlines(True) if "device_spec" not in line)
        conf.write_text("".join(kept))
        self.follow(steps, "compute", "flavor")

    def mend(self, split):
        self.admin.compute.resize_server(split, self.admin.compute.find_flavor("gpu"))
        self.wait(split, "VERIFY_RESIZE")
        self.admin.compute.confirm_server_resize(split)
        self.wait(split)
        self.assertOnOneGroup(split, 2)

    def leave(self, *old):
        """As docs/adopt.md has it."""
        new = self.boot("pair1")
        self.assertOnOneGroup(new, 2)
        before = self.watch(new, *old)

        for flavor in self.admin.compute.flavors():
            self.admin.compute.delete_flavor_extra_specs_property(flavor, specs.INTERLOCK)
        placement = self.admin.placement
        placement.put(f"/traits/{traits.INTERLOCK}", microversion="1.6", raise_exc=True)
        for host in self.options.hosts:
            path = f"/resource_providers/{placement.find_resource_provider(host).id}/traits"
            body = placement.get(path, microversion="1.6").json()
            body["traits"].append(traits.INTERLOCK)
            placement.put(path, json=body, microversion="1.6", raise_exc=True)
        conf = self.files.nova_conf()
        text = conf.read_text().replace("NVLinkFilter,", "")
        text = text.replace(",nvlink_sched.scheduler.all_weighers", "")
        conf.write_text(text.replace("available_filters = nvlink_sched.scheduler.all_filters", ""))
        configs.write_paste(self.files, middleware=False)
        self.sandbox.restart(*cloud.CONTROLLERS)
        for host in self.options.hosts:
            self.run_plain_compute(True, host)

        self.assertEqual(before, self.watch(new, *old))
        self.assertIn("does not publish", self.nvlink("availability", exits=2).stderr)
        self.assertEqual(2, len(self.gpus(self.boot("gpu"))))
        # Its copy of the flavor still has the interlock, and it can move all the same.
        self.assertIn(specs.INTERLOCK, self.wait(new).flavor.extra_specs)
        self.delete(*old)
        self.migrate(new)
        self.assertNotEqual(before[0][0].host, self.guest(new).host)


class TestAdoptWithoutPlacement(Story):
    options = options.Options(
        stock=True,
        controller_conf="[filter_scheduler]\npci_in_placement = false\n",
        compute_conf="[pci]\nreport_in_placement = false\n",
    )

    def test_servers_are_found_and_mended(self):
        server = self.boot(self.create_flavor("pair", "h100:2"), host="hgx-1")
        self.assertRaises(AssertionError, self.assertOnOneGroup, server)
        before = self.watch(server)

        steps = self.plan(exits=0)
        self.assertEqual("unknown", steps[-1]["action"])
        self.follow(steps, "compute")
        steps = self.plan(exits=1)
        self.assertEqual(f"server server ({server.id})", steps[-1]["where"])
        self.follow(steps, "controller", "flavor")
        (verify,) = (step for step in steps if step["action"] == "verify")
        self.follow_doctor(*shlex.split(verify["command"]), left=["split"])
        self.assertEqual(before, self.watch(server))

        self.migrate(server)
        self.assertOnOneGroup(server, 2)
        self.assertOnOneGroup(self.boot("pair"), 2)
