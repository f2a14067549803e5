"""A cloud with Neutron, two cells and many projects, in which a GPU and a cell fail."""

import contextlib
import re
import shlex
import sqlite3
import unittest
import uuid

from openstack import exceptions as sdk

from nvlink_sched.sandbox import cloud, layout, options
from tests.sandbox import base

NEAR, FAR = "hgx-1", "hgx-2"


@unittest.skipUnless(base.has_neutron(), "Neutron is not installed: it is in the `neutron` extra")
class TestRealCloud(base.SandboxTestCase):
    options = options.Options(neutron=True, second_cell=[FAR])

    def setUp(self):
        super().setUp()
        if not self.admin.compute.find_flavor("gpu.h100.x1"):
            self.nvlink("flavor", "publish", "--apply")
        self.addCleanup(self.delete)
        self.alice = self.connections[base.ALICE]

    def launch(self, *flags, **how):
        words = ("launch", "job", "--image", layout.IMAGE, "--network", layout.NETWORK, *flags)
        return self.nvlink_json(*words, cloud=base.ALICE, **how)

    def test_the_readmes_line(self):
        (line,) = re.findall(
            "(?m)^openstack server create .*", (base.ROOT / "README.md").read_text()
        )
        line = line.replace("IMAGE", layout.IMAGE).replace("NETWORK", layout.NETWORK)
        self.openstack(*shlex.split(line)[1:], cloud=base.ALICE)
        (server,) = self.alice.compute.servers()
        self.assertOnOneGroup(server, 2)
        self.assertIn(
            server.addresses[layout.NETWORK][0]["OS-EXT-IPS-MAC:mac_addr"], self.guest(server).xml
        )

    def test_launch_with_a_network_and_a_security_group_in_both_cells(self):
        group = self.alice.network.create_security_group(name="imex")
        rows = self.launch("--gpus", "8", "--count", "2", "--security-group", "imex")
        self.assertEqual({NEAR, FAR}, {self.guest(row["id"]).host for row in rows})
        for row in rows:
            self.assertOnOneGroup(row["id"], 8)
            (port,) = self.admin.network.ports(device_id=row["id"])
            self.assertEqual(row["addresses"], [each["ip_address"] for each in port.fixed_ips])
            self.assertEqual(
                ([group.id], "ovs", self.guest(row["id"]).host),
                (port.security_group_ids, port.binding_vif_type, port.binding_host_id),
            )

    def test_a_cell_is_down(self):
        group = self.admin.compute.create_server_group(name="g", policy="soft-anti-affinity")
        for host in (NEAR, FAR):
            self.boot("gpu.h100.x2", name=host, host=host, scheduler_hints={"group": group.id})
        self.addCleanup(
            self.nvlink, "sandbox", "restart", "--dir", self.sandbox.layout.root, "cell2"
        )
        self.nvlink("sandbox", "stop", "--dir", self.sandbox.layout.root, "cell2")

        for command in ("host list", "audit", "explain gpu.h100.x4", "metrics"):
            said = self.nvlink(*command.split(), exits=int(command == "audit")).stderr
            self.assertRegex(said, f"A cell of Nova does not answer.*: {FAR}", command)
            self.assertIn("does not list server groups", said)
        states = {
            row["host"]: (row["state"], row["free"]) for row in self.nvlink_json("host", "list")
        }
        self.assertEqual({NEAR: ("up", 6), FAR: ("down", 0)}, states)
        self.assertIn("usage would be too low", self.nvlink("usage", exits=2).stderr)
        self.assertIn("cell is down", self.nvlink("flavor", "publish", exits=2).stderr)

        (counted,) = self.nvlink_json("capacity", "--flavor", "gpu.h100.x2")
        (available,) = self.nvlink_json("availability", "gpu.h100.x2", cloud=base.ALICE)
        self.assertEqual((3, 3), (counted["launchable"], available["servers"]))
        for row in self.launch("--gpus", "2", "--count", "3"):
            self.assertEqual(NEAR, self.guest(row["id"]).host)

    def test_a_gpu_fails_and_returns(self):
        server = self.boot("gpu.h100.x1", host=FAR)
        (bad,) = self.guest(server).addresses
        self.delete(server)
        flag = self.sandbox.layout.broken_gpu(FAR, bad)
        flag.touch()
        self.addCleanup(flag.unlink, missing_ok=True)
        self.boot("gpu.h100.x1", host=FAR, status="ERROR")
        self.assertNotIn(bad, self.guest(self.boot("gpu.h100.x1", host=FAR)).addresses)
        self.sandbox.restart(cloud.compute(FAR))

        self.assertIn("Unknown PCI header", self.gpu(bad)["cordon_reason"])
        (finding,) = self.nvlink_json("doctor", exits=1)
        self.assertEqual(("gpu-failed", FAR), (finding["check"], finding["where"]))
        self.assertRegex(self.nvlink("metrics").stdout, f'failed_device.*"{bad}",host="{FAR}"')

        self.nvlink("gpu", "cordon", FAR, bad, "--reason", "RMA №7, <ticket>", "--apply")
        self.assertEqual("RMA №7, <ticket>", self.gpu(bad)["cordon_reason"])
        self.assertRegex(self.gpu(bad)["cordoned_since"], r"^20..-..-..T.*\+00:00$")
        self.assertIn(
            "120 bytes",
            self.nvlink("gpu", "cordon", FAR, bad, "--reason", "x" * 121, exits=2).stderr,
        )

        flag.unlink()
        self.run_program(*shlex.split(finding["remedy"].partition("Then: ")[2]))
        self.delete()
        self.assertOnOneGroup(self.boot("gpu.h100.x8", host=FAR), 8)
        left = self.admin.placement.get("/traits", microversion="1.6").json()["traits"]
        self.assertEqual([], [name for name in left if re.search("CORDON_(NOTE|FAILED)", name)])

    def gpu(self, address):
        return next(
            row for row in self.nvlink_json("host", "show", FAR) if row["address"] == address
        )

    def test_more_projects_than_keystone_lists_at_once(self):
        made = {uuid.uuid4().hex: f"team-{number}" for number in range(1201)}
        # Through the API, this would take a minute.
        database = sqlite3.connect(self.sandbox.layout.root / "db" / "keystone.sqlite")
        with contextlib.closing(database), database:
            database.executemany(
                "INSERT INTO project (id, name, extra, enabled, domain_id, parent_id, is_domain) "
                "VALUES (?, ?, '{}', 1, 'default', 'default', 0)",
                made.items(),
            )
        self.assertEqual(1000, len(self.admin.identity.get("/projects").json()["projects"]))
        for project in (min(made), max(made)):
            for key in (project, made[project]):
                (row,) = self.nvlink_json("quota", "show", "--project", key, exits=None)
                self.assertEqual((project, made[project]), (row["project_id"], row["project"]))

    def test_unified_limits_that_nobody_registered(self):
        plain = self.options.nova_text()
        self.addCleanup(self.sandbox.restart, "nova-api")
        self.addCleanup(self.sandbox.write_nova_conf, None, plain)
        driver = "[quota]\ndriver = nova.quota.UnifiedLimitsDriver\n"
        self.sandbox.write_nova_conf(None, plain + driver)
        self.sandbox.restart("nova-api")
        self.assertRaises(sdk.ForbiddenException, self.boot, "gpu.h100.x1", base.ALICE)
        conf = self.sandbox.layout.nova_conf()
        (finding,) = self.nvlink_json("doctor", "--controller", conf, exits=1)
        self.assertEqual("limit-unregistered", finding["check"])
