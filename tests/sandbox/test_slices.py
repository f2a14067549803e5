"""The shipped example with slices, as an operator and a tenant use it."""

import dataclasses
import datetime

from openstack import exceptions as sdk

from nvlink_sched.cloud import holds
from nvlink_sched.model import holds as model_holds
from nvlink_sched.model.topology import Topology
from nvlink_sched.sandbox import cloud as sandbox_cloud
from nvlink_sched.topology import file as topology_file
from tests import slices
from tests.sandbox import base
from tests.sandbox.queueing import steps
from tests.sandbox.tenants import accounting

FUNCTIONS, MEDIATED = "gpu.h100.1g.10gb", "gpu.a100-pcie-80gb.2g.20gb"
SHARED = "gpu.a100-pcie-80gb.shared.20c"


def topology():
    """With one more host like the first, which is disabled but for a drain."""
    first, second = base.topology("mig").kinds
    return Topology((dataclasses.replace(first, hosts=(*first.hosts, "spare")), second))


class TestSlices(steps.Steps, base.SandboxTestCase):
    options = dataclasses.replace(
        steps.with_queue(topology(), controller_conf=accounting.UNIFIED_LIMITS), fabric_hook=True
    )

    published = True

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.has_flavors = False

    def setUp(self):
        super().setUp()
        if not self.has_flavors:
            self.cli("flavor publish --apply")
            self.use_the_spare("disabled")
            type(self).has_flavors = True

    def use_the_spare(self, status):
        (service,) = self.admin.compute.services(host="spare", binary="nova-compute")
        self.admin.compute.update_service(service, status=status)
        wanted = {"enabled": "up"}.get(status, status)
        self.until(lambda: self.cli("host list").rows[-1]["state"] == wanted, "Placement to follow")

    def gpu_of(self, server):
        guest = self.guest(server)
        ((gpu, _),) = slices.slice_of(self.sandbox.topology.kind_of(guest.host), guest.xml)
        return gpu

    def launchable(self):
        return {row["flavor"]: row["launchable"] for row in self.cli("capacity").rows}

    def doctor(self, path, **how):
        where = self.sandbox.layout
        hosts = "".join(f" --compute {h}={where.nova_conf(h)}" for h in self.options.hosts)
        return self.cli(f"doctor {path} --controller {where.nova_conf()}{hosts}", **how).rows

    def test_slices_and_whole_gpus_fill_the_hosts(self):
        self.assertEqual([], self.doctor(self.sandbox.layout.topology))
        fits = self.launchable()
        self.assertEqual((14, 3, 4), (fits[FUNCTIONS], fits[MEDIATED], fits[SHARED]))
        self.assertNotIn("gpu.h100.x8", fits)
        self.assertIn("Shared use of one", self.admin.compute.find_flavor(SHARED).description)

        need = "--gpus 1 --model h100 --min-gpu-memory 10G"
        found = self.cli(f"flavor find {need}", base.ALICE).rows
        self.assertEqual(["gpu.h100.x1"], [row["name"] for row in found])
        jobs = [
            self.launch(f"{need} --allow-slice --count 7"),
            self.launch(f"--flavor {FUNCTIONS} --count 7", base.BOB),
            self.launch(f"--flavor {MEDIATED} --count 3"),
        ]
        gpus = [{self.gpu_of(row["id"]) for row in job.rows} for job in jobs]
        self.assertEqual([[{0}, {2}], [{2}]], [sorted(gpus[:2], key=min), gpus[2:]])
        for flavor in (FUNCTIONS, MEDIATED):
            error = self.assertRaises(sdk.ConflictException, self.boot, flavor, base.ALICE)
            self.assertRegex(error.details, r"No host has a free \S+ slice\.")
            self.assertIn("has no free slice", self.cli(f"explain {flavor}", exits=1).out)
        for size in (4, 2):
            self.assertOnOneGroup(self.boot(f"gpu.h100.x{size}"), size)

        self.assertEqual([], self.cli("audit").rows)
        used = {
            (r["project"], r["model"]): r["gpus_now"] for r in self.cli("usage --from-nova").rows
        }
        self.assertEqual(
            (7, 3), (used["beta", "h100-1g-10gb"], used["alpha", "a100-pcie-80gb-2g-20gb"])
        )
        self.assertEqual([], [r for r in self.cli("flavor publish").rows if r["action"] != "keep"])

    def test_quota_counts_slices_in_both_forms(self):
        for flavor, model in ((FUNCTIONS, "h100-1g-10gb"), (SHARED, "a100-pcie-80gb-shared-20c")):
            self.cli(f"quota set --project alpha {model}=1 --apply")
            self.addCleanup(self.cli, f"quota set --project alpha {model}=unlimited --apply")
            self.gpu_of(self.boot(flavor, base.ALICE))
            self.assertRaises(sdk.ForbiddenException, self.boot, flavor, base.ALICE)
            rows = {row["model"]: row for row in self.cli("quota show", base.ALICE).rows}
            self.assertEqual((1, 1), (rows[model]["gpus_now"], rows[model]["limit"]))

    def test_the_queue_keeps_a_slice_and_not_its_gpu(self):
        self.cli("gpu cordon mig-1 2 --apply")
        self.addCleanup(self.cli, "gpu uncordon mig-1 2 --apply")
        start = datetime.datetime.now(datetime.timezone.utc).isoformat()
        self.allow_bookings("alpha", "h100-1g-10gb=1")
        self.cli(
            f"reservation create mine --flavor {FUNCTIONS} --start {start} --for 1h", base.ALICE
        )
        self.assertEqual(6, self.launchable()[FUNCTIONS])
        direct = self.launch(f"--flavor {FUNCTIONS} --count 4", base.BOB).rows
        booked = self.run_job("booked", f"--flavor {FUNCTIONS} --reservation mine")
        self.until(lambda: self.launchable()[FUNCTIONS] == 2, "the booked slice to count once")
        fenced = f"_AFTER{model_holds.tag(booked.servers[0])}_"
        self.assertIn(fenced, " ".join(holds.names(self.admin)))
        second = self.submit("second", f"--flavor {FUNCTIONS} --reservation mine")

        keys = [self.submit(f"job{n}", f"--flavor {FUNCTIONS}", base.BOB) for n in range(3)]
        running = [self.job(key, state="running") for key in keys[:2]]
        self.until(lambda: self.held("mig-1") == [("used", "waiting")], "one slice to be fenced")
        self.delete(direct[0]["id"])
        running += [booked, self.job(keys[2], state="running")]
        self.assertEqual([0] * 4, [self.gpu_of(job.servers[0]) for job in running])
        self.job(second, state="waiting")

    def test_a_gpu_is_sliced_and_made_whole_again(self):
        path = self.sandbox.layout.root / "wanted.yaml"
        path.write_text(self.sandbox.layout.topology.read_text())
        self.addCleanup(path.unlink)

        def convert(flags="--apply", **how):
            result = self.cli(f"gpu convert {path} mig-1 {flags}", **how)
            return [(row["gpu"], row["next"]) for row in result.rows], result.err

        def take_the_steps_on_the_host():
            wanted = dataclasses.replace(self.options, topology=topology_file.load(path))
            self.sandbox.set_hardware(wanted.topology)
            self.sandbox.configure(wanted)
            self.sandbox.restart(sandbox_cloud.compute("mig-1"))

        bystander, pair = self.boot("gpu.h100.x4"), self.boot("gpu.h100.x2")
        how = "--into 1g.10gb --vgpu-type 1074 --vf-offset 2"
        self.nvlink("topology", "slice", path, "mig-1", "--cheapest", 1, *how.split(), "--apply")
        self.assertEqual([(1, "cordon")], convert("", exits=1)[0])
        self.assertIn("slices-differ", [row["check"] for row in self.doctor(path, exits=1)])
        steps_left, said = convert(exits=1)
        self.assertEqual([(1, "drain")], steps_left)
        self.assertNotIn("Stop nova-compute", said)

        self.delete(pair)
        steps_left, said = convert(exits=1)
        self.assertEqual([(1, "host")], steps_left)
        self.assertIn("--format slices", said)
        take_the_steps_on_the_host()
        self.assertEqual(14, self.launchable()[FUNCTIONS])
        self.assertEqual([(1, "done")], convert()[0])
        self.assertEqual(21, self.launchable()[FUNCTIONS])
        self.assertEqual([], self.doctor(path))

        self.nvlink("topology", "slice", path, "mig-1", "--gpu", 1, "--whole", "--apply")
        self.cli("gpu cordon mig-1 0 2 --apply")
        moved = [row["id"] for row in self.launch(f"--flavor {FUNCTIONS} --count 2").rows]
        self.cli("gpu uncordon mig-1 0 2 --apply")
        self.use_the_spare("enabled")
        self.addCleanup(self.use_the_spare, "disabled")
        self.assertIn("sriov-manage -d 0000:2a:00.0", convert(exits=1)[1])
        self.assertEqual(1, len({(self.guest(each).host, self.gpu_of(each)) for each in moved}))
        self.assertEqual("spare", self.guest(moved[0]).host)
        take_the_steps_on_the_host()
        self.assertEqual([(1, "done")], convert()[0])
        self.assertEqual([1, 3], self.gpus(self.boot("gpu.h100.x2", host="mig-1")))
        self.assertOnOneGroup(bystander, 4)
