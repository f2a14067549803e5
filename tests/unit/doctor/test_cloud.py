"""Findings in what the cloud reports."""

import dataclasses

import ddt

from nvlink_sched.fleet import snapshot
from nvlink_sched.model import specs, traits
from tests import machines
from tests.unit.doctor import base
from tests.unit.doctor.base import ADDRESS
from tests.unit.fleet import fleets

PINNED = {"hw:cpu_policy": "dedicated", "hw:numa_nodes": None}
POLICY = "hw:pci_numa_affinity_policy"


@ddt.ddt
class Hosts(base.TestCase):
    def test_a_vanished_gpu_is_named(self):
        base.with_gpus(self.cloud, "h2", lambda index, _: None if index == 2 else {})
        self.finding("gpu-vanished", "h2", f"GPU 2 at {ADDRESS[2]} (h100)", "out of service")
        found = self.rows(self.cloud.snapshot(), "doctor", exits=1)
        self.assertEqual(["gpu-vanished"], [each["check"] for each in found])

    @ddt.data(
        (lambda t: t - {"CUSTOM_NVLINK_SET_2_0"}, "the set of 2 on"),
        (lambda t: t | {"CUSTOM_NVLINK_MESH_0"}, "there is no mesh"),
        (lambda t: t | {"CUSTOM_NVLINK_CLIQUE_A"}, "CLIQUE_* should be absent"),
        (lambda t: t | {"CUSTOM_NVLINK_MODEL_A100"}, "MODEL_* should be h100"),
        (lambda t: frozenset(), "CUSTOM_NVLINK is not on"),
    )
    @ddt.unpack
    def test_traits_differ_from_the_file(self, change, words):
        base.with_gpus(self.cloud, "h2", lambda _, gpu: {"traits": change(gpu.traits)})
        self.finding("host-traits", words, "--host h2")

    def test_hosts_on_one_side_only(self):
        del self.cloud.hosts["h2"]
        self.cloud.host("h3")
        self.finding("host-missing", "h2", also=["host-unlisted"])

    def test_a_host_is_known_by_its_hypervisor_too(self):
        self.cloud.hosts["h2"] = dataclasses.replace(self.cloud.hosts["h2"], name="h2.example")
        self.assertHealthy()

    def test_no_gpus_and_more_gpus(self):
        base.with_gpus(self.cloud, "h1", lambda *_: None)
        self.finding("host-no-gpus", "h1")
        ours = frozenset([traits.MANAGED, traits.PINNED_MOVES])
        more = snapshot.Device("x", "0000:99:00.0", "CUSTOM_GPU_H100", ours)
        self.cloud.host("h1", devices=(more,))
        self.finding("gpu-unlisted", "0000:99:00.0")

    def test_another_class_than_the_topologys(self):
        base.with_gpus(self.cloud, "h2", lambda *_: {"resource_class": "CUSTOM_OLD"})
        self.finding("host-class", "CUSTOM_OLD")
        self.cloud.server("job", "h2", [5])
        self.finding("class-in-use", "would not start")

    @ddt.data((ADDRESS[0], True), ("0000:10:00.4", True), ("0000:84:00.0", False))
    @ddt.unpack
    def test_also_a_vgpu(self, parent, both):
        self.cloud.host("h1", devices=(snapshot.Device("v", parent, "VGPU", capacity=4),))
        self.finding("gpu-also-vgpu", ADDRESS[0]) if both else self.assertHealthy()

    def test_the_interlock_on_a_host(self):
        self.cloud.host("h1", traits=[traits.INTERLOCK, *fleets.NEW_LIBVIRT])
        self.finding("interlock-defeated", "h1")


@ddt.ddt
class Flavors(base.TestCase):
    @ddt.data(
        (2, {specs.INTERLOCK: None}, "flavor-interlock", f"--property {specs.INTERLOCK}=required"),
        (2, {"resources:VGPU": "1"}, "flavor-vgpu", "must not be mixed"),
        (2, {"resources1:VGPU": "1"}, "flavor-vgpu", "unset --property resources1:VGPU"),
        (2, {"resources:CUSTOM_GPU_H100": "2"}, "flavor-resources", "attaches none"),
        (2, {"resources:CUSTOM_RESERVATION_1": "1"}, "blazar-instance-lease", "twice"),
        (3, {}, "flavor-size", "1, 2, 4, 8"),
        (2, {specs.CLIQUE: "same"}, "flavor-clique", "no host"),
        (2, {specs.CLIQUE: "true"}, "flavor-clique", "no effect"),
        (2, {specs.ALIAS: "h100:2,nic:1"}, "flavor-alias", "nic"),
        (2, {specs.ALIAS: "h100"}, "flavor-alias", "NAME:COUNT"),
        (8, PINNED, "flavor-numa", f"{POLICY}=preferred"),
        (8, {**PINNED, POLICY: "required"}, "flavor-numa", "hw:numa_nodes=2"),
        (8, {"hw:mem_page_size": "1GB", "hw:numa_nodes": None}, "flavor-numa", "never land"),
        (8, {"hw:numa_nodes": "1"}, "flavor-numa", "never land"),
    )
    @ddt.unpack
    def test_finding(self, count, extra, check, words):
        self.offer(count, extra)
        self.finding(check, f"flavor gpu.h100.x{count}", words)

    def test_blazars_virtual_instances(self):
        reserved = {"resources:CUSTOM_RESERVATION_1": "1"}
        self.cloud.flavors += (snapshot.Flavor("1", "reservation:1", 1, 512, extra_specs=reserved),)

        def on(host):
            return (snapshot.Aggregate("a", hosts=(host,), metadata={"reservation": "1"}),)

        self.assertHealthy(aggregates=on("cpu-1"))
        self.finding("blazar-instance-lease", "get no GPUs", aggregates=on("h1"))

    @ddt.data(
        (4, PINNED),
        (8, {**PINNED, POLICY: "preferred"}),
        (8, {**PINNED, "hw:numa_nodes": "2"}),
        (1, {specs.ALIAS: None, specs.INTERLOCK: None, "resources:VGPU": "1"}),
        (1, {specs.ALIAS: "nic:1", specs.INTERLOCK: None}),
    )
    @ddt.unpack
    def test_healthy(self, count, extra):
        self.offer(count, extra)
        self.assertHealthy()

    def test_the_aliass_numa_policy_counts(self):
        self.offer(8, PINNED)
        self.edit('"name"', '"numa_policy": "preferred", "name"')
        self.assertHealthy()

    def test_a_mesh_across_nodes(self):
        self.cloud = fleets.Builder().host("b", machines.BOARD)
        board = dataclasses.replace(machines.BOARD, hosts=("b",))
        path = self.tmp / "board.yaml"
        path.write_text(base.file.dump(base.topology.Topology((board,))))
        self.cloud.flavors = tuple(base.flavor(n, "a100", PINNED) for n in (2, 3))
        found = self.rows(self.cloud.snapshot(), "doctor", path, exits=1)
        self.assertEqual(["flavor gpu.a100.x3"], [each["where"] for each in found])
