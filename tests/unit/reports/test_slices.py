"""The tool's views, flavors and checks, on the shipped example with slices."""

import dataclasses
import pathlib

from nvlink_sched.fleet import selectors, snapshot, snapshot_file
from nvlink_sched.model import specs
from nvlink_sched.novaconf import render
from nvlink_sched.operations.publish import catalog, design, export
from nvlink_sched.reports import audit, metrics
from nvlink_sched.reports.page import render as page
from nvlink_sched.topology import file
from tests.unit.doctor import base
from tests.unit.fleet import fleets

MIG = file.load(pathlib.Path(__file__).parents[3] / "etc/topologies/mig.yaml")
SLICE, A100 = "gpu.h100.1g.10gb", "gpu.a100-pcie-80gb"


class TestSlices(base.TestCase):
    def setUp(self):
        super().setUp()
        self.topology, self.cloud = MIG, fleets.Builder()
        self.controller = render.controller(MIG)
        self.computes = {host: render.compute(MIG, host) for host in MIG.hosts}
        for kind in MIG.kinds:
            sizes = {"VCPU": 112, "MEMORY_MB": 1 << 20, "DISK_GB": 5600}
            stock = {name: snapshot.Inventory(total) for name, total in sizes.items()}
            self.cloud.host(kind.hosts[0], kind, inventories=stock)
        self.cloud.flavors = tuple(
            design.make(self.cloud.snapshot(), [catalog.Entry()], {}, {}).flavors
        )
        self.flavors = {each.name: each for each in self.cloud.flavors}

    def run_slices(self, *names):
        for name in names:
            self.cloud.server(name, "mig-1", [0], self.flavors[SLICE])

    def test_flavors_tile_the_host_and_say_what_they_are(self):
        one, part = self.flavors["gpu.h100.x1"], self.flavors[SLICE]
        self.assertEqual((14, 128000, 700), (one.vcpus, one.ram_mib, one.disk_gib))
        self.assertEqual((2, 18285, 100), (part.vcpus, part.ram_mib, part.disk_gib))
        self.assertEqual(
            "A MIG slice (1g.10gb) of one NVIDIA H100 GPU, with 10 GiB and compute of its own.",
            part.description,
        )
        shared = self.flavors[f"{A100}.shared.20c"]
        self.assertEqual(
            "Shared use of one NVIDIA A100-PCIE-80GB GPU, with 20 GiB of its memory. Up to 4 "
            "servers take turns on its compute, so its speed varies.",
            shared.description,
        )
        self.assertNotIn(specs.ALIAS, shared.extra_specs)
        self.assertEqual([], export.describe(self.cloud.snapshot(), {}).gaps)

        entry = catalog.Entry(name="s-{model}-{gpus}", sizes={"vcpus_per_gpu": 3}, gpus=(1,))
        made = {
            each.name: each.vcpus
            for each in design.make(self.cloud.snapshot(), [entry], {}, {}).flavors
        }
        self.assertEqual((3, 1), (made["s-h100-1"], made["s-h100.1g.10gb-1"]))

    def test_functions_that_are_not_declared_as_slices_get_no_flavor_and_do_not_fit(self):
        by_hand = fleets.Builder(fleets.flavor(1)).host("h")
        base.with_gpus(by_hand, "h", lambda *_: {"capacity": 7})
        made = design.make(by_hand.snapshot(), [catalog.Entry()], {}, {})
        self.assertEqual([], made.flavors)
        self.assertIn("Declare them under `slices`", made.notes[0])
        (row,) = self.rows(by_hand.snapshot(), "explain", "gpu.h100.x1", exits=1)
        self.assertIn("placed only as slices", row["reason"])

    def test_a_slice_is_selected_only_on_request(self):
        def select(**need):
            found = selectors.Selector(**{"gpus": 1, **need}).select(self.cloud.flavors)
            return [each.flavor.name for each in found]

        self.assertEqual(["gpu.h100.x1", f"{A100}.x1"], select(min_memory_mib=10240))
        self.assertEqual(SLICE, select(min_memory_mib=10240, allow_slice=True)[0])
        self.assertNotIn(SLICE, select(min_memory_mib=11264, allow_slice=True))
        self.assertEqual([SLICE, "gpu.h100.x1"], select(models=("h100",), allow_slice=True))
        self.assertEqual([f"{A100}.x1"], select(models=("a100",)))
        self.assertEqual(["gpu.h100.x2"], select(models=("h100",), gpus=2, allow_slice=True))
        self.assertEqual([SLICE], select(models=("h100-1g-10gb",)))
        self.assertEqual([SLICE], select(gpus=None, flavor=SLICE))

    def test_views_count_slices_apart_from_gpus(self):
        self.run_slices("one", "two")
        seen = self.cloud.snapshot()
        row = self.rows(seen, "host", "list")[0]
        figures = [row[key] for key in ("model", "gpus", "free", "slices", "free_slices", "map")]
        self.assertEqual(["h100", 8, 6, 14, 12, "/./....."], figures)
        self.assertEqual(seen, snapshot_file.load(self.file))
        self.assertIn(
            "slices of 0  AB.....  h100-1g-10gb", self.view(seen, "host", "show", "mig-1")
        )
        rows = self.rows(seen, "host", "show", "mig-1")
        self.assertEqual(
            [(0, 0, "one"), (0, 1, "two"), (0, 2, None)],
            [(r["gpu"], r["slice"], r["server"]) for r in rows[:3]],
        )
        by_model = {r["model"]: r for r in self.rows(seen, "capacity", "--by", "model")}
        self.assertEqual(
            [14, 12, 2, "h100"],
            [by_model["h100-1g-10gb"][k] for k in ("gpus", "free", "used", "slice_of")],
        )
        self.assertEqual(["0000:18:00.0"], self.rows(seen, "explain", SLICE)[0]["gpus"])
        self.assertEqual([], self.rows(seen, "audit"))

        samples = {
            (sample.name[len(metrics.PREFIX) :], *sample.labels.values()): sample.value
            for family in metrics.families(seen)
            for sample in family.samples
        }
        self.assertEqual(12, sum(n for key, n in samples.items() if key[0] == "gpus"))
        self.assertEqual(2, samples["gpus", "h100", "az1", "sliced"])
        self.assertEqual(12, samples["slices", "h100-1g-10gb", "az1", "free"])
        self.assertEqual(2, samples["project_slices", "p1", "alpha", "h100-1g-10gb"])
        self.assertEqual([], [key for key in samples if key[0] == "project_gpus"])
        html = page.page(seen)
        for part in ("<b>12</b> GPUs", "<b>19</b> slices free", "5 of 7 h100-1g-10gb slices free"):
            self.assertIn(part, html)

    def test_more_servers_than_slices_are_found(self):
        self.run_slices(*"abcdefgh")
        self.assertEqual(
            {"shared"}, {r["kind"] for r in self.rows(self.cloud.snapshot(), "audit", exits=1)}
        )

    def test_a_guest_on_a_slice_that_placement_counts_as_free_is_found(self):
        self.run_slices("fine", "other-gpu", "two")
        self.cloud.server("mediated", "mig-2", [2], self.flavors[f"{A100}.2g.20gb"])
        seen = self.cloud.snapshot()
        hosts = {host.name: host for host in seen.hosts}
        guests = {
            "fine": {"0000:18:01.0"},
            "other-gpu": {"0000:3a:00.2"},
            "two": {"0000:18:00.2", "0000:18:00.3"},
            "stranger": {"0000:18:00.4"},
        }
        self.assertEqual(
            [
                ("other-gpu", ("0000:3a:00.0",)),
                ("stranger", ("0000:18:00.0",)),
                ("two", ("0000:18:00.0", "0000:18:00.0")),
            ],
            [(each.consumer, each.gpus) for each in audit.compare(seen, hosts["mig-1"], guests)],
        )
        self.assertEqual([], audit.compare(seen, hosts["mig-2"], {"mediated": set()}))

    def test_quota_counts_mediated_slices_on_any_nova(self):
        limits = tuple(
            snapshot.Limit(each, 1)
            for each in ("CUSTOM_GPU_H100_1G_10GB", "CUSTOM_GPU_A100_PCIE_80GB_2G_20GB")
        )
        for version, allowed in (("2.104", (1, 1)), ("2.96", (14, 1))):
            seen = self.cloud.snapshot(limits=limits, compute_version=version)
            fits = {
                r["flavor"]: r["launchable"]
                for r in self.rows(seen, "capacity", "--project", "alpha")
            }
            self.assertEqual(allowed, (fits[SLICE], fits[f"{A100}.2g.20gb"]))

    def test_doctor(self):
        self.assertHealthy()
        self.finding("slices-form", "mig-1", compute_version="2.96")
        healthy = dict(self.computes)
        for host, old, new, check, words in (
            ("mig-1", '"managed": "no"', '"managed": "yes"', "slices-config", '"managed": "no"'),
            ("mig-2", ",0000:b1:00.6\n", "\n", "slices-config", "their device_addresses"),
            (
                "mig-2",
                "[devices]",
                'device_spec = {"address": "0000:b1:00.0"}\n[devices]',
                "slices-also-whole",
                "GPU 2",
            ),
        ):
            self.computes = dict(healthy)
            self.edit(old, new, host)
            self.finding(check, words)
        self.computes = healthy

        mixed = {**self.flavors[SLICE].extra_specs, specs.ALIAS: "h100-1g-10gb:1,h100:1"}
        self.cloud.flavors = (dataclasses.replace(self.flavors[SLICE], extra_specs=mixed),)
        self.finding("flavor-slice", "can never land")
        self.cloud.flavors = ()
        base.with_gpus(self.cloud, "mig-1", lambda index, _: {"capacity": 5} if index == 0 else {})
        self.finding("gpu-vanished", "GPU 0 at ", "has only 5 of its 7 slices")
        self.view(self.cloud.snapshot(), "host", "show", "mig-1")
        self.assertIn("has only 5 of its 7 slices", self.said)
