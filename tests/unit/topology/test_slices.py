"""Slices in the topology file, in saved output, and on a host."""

import dataclasses
import json

from nvlink_sched import exceptions
from nvlink_sched.model import slices, traits
from nvlink_sched.model.slices import Slicing
from nvlink_sched.topology import file, readers, survey
from nvlink_sched.topology.hardware import slice_profiles
from tests.unit.topology import base
from tests.unit.topology.output import BRIDGED, HGX, HGX_SETS
from tests.unit.topology.test_host import HostTestCase

MIG, WHOLE = ((base.EXAMPLES / f"{name}.yaml").read_text() for name in ("mig", "hgx-h100"))
FLAGS = ("--vgpu-type", 1074, "--vf-offset", 2)
RTX = "NVIDIA RTX Pro 6000 Blackwell"
CREATABLE = "ID    : vGPU Name\n1074  : NVIDIA H100XM-1-10C\n1076  : NVIDIA H100XM-3-40C\n"


def rtx_types():
    names = {1540: "12Q", 1558: "1-12Q", 1560: "1-24C", 1561: "1-24Q", 1572: "2-48C"}
    names[1590] = "1-24CME"
    return "".join(f"{number} : {RTX} DC-{name}\n" for number, name in names.items())


def instances(*profiles_by_gpu):
    rows = (
        f"|   {gpu}  MIG {profile}         19        {number}          {number}:1     |\n"
        for number, (gpu, profile) in enumerate(profiles_by_gpu)
    )
    return "| GPU instances:     |\n" + "".join(rows)


def slicings(kind):
    return {gpu.index: slicing for gpu, slicing in kind.sliced}


class TestFile(base.TestCase):
    def test_a_sliced_gpu_is_in_no_group(self):
        rows = json.loads(self.command("show", "-f", "json", MIG))
        groups = [(row["kind"], *row["gpus"]) for row in rows]
        self.assertEqual(
            [("slices", 0), ("slices", 2), ("set", 1, 3), ("set", 4, 6), ("set", 5, 7)], groups[:5]
        )
        self.assertEqual(("set", 4, 5, 6, 7), groups[5])
        self.assertEqual(["0000:18:00.2", "0000:18:01.0"], rows[0]["addresses"][::6])
        lost = "set [0, 2], set [0, 1, 2, 3], set [0, 1, 2, 3, 4, 5, 6, 7]."
        self.assertIn(f"without NVLink: GPU 0, 2. That costs {lost}", self.stderr)
        self.assertIn("GPU 2-3. That costs no group.", self.stderr)
        self.assertNotIn("instead", self.stderr)

    def test_impossible_layouts_say_why(self):
        first = '{gpu: 0, profile: 1g.10gb, vgpu_type: 1074, form: vf, first_vf: "0000:18:00.2"}'
        line = MIG[: MIG.index(first)].count("\n") + 1
        for old, new, said in (
            ("1g.10gb", "1g.5gb", "has no MIG profile 1g.5gb. It has 1g.10gb, "),
            ("1g.10gb", "3g.40gb, count: 3", "holds at most 2 of 3g.40gb, not 3."),
            ("1g.10gb", "96q", "has too little memory for 96q."),
            ("1g.10gb", "40c, count: 3", "holds at most 2 of 40c, not 3."),
            ("1g.10gb", "half", "a MIG profile such as 1g.10gb"),
            ("gpu: 0", "gpu: 9", "there is no GPU 9"),
            (', first_vf: "0000:18:00.2"', "", "needs first_vf"),
            ("18:00.2", "19:00.2", "on its own bus"),
            ("18:00.2", "18:00.0", "after it"),
        ):
            path = self.save(MIG.replace(first, first.replace(old, new)))
            error = str(self.assertRaises(exceptions.InputError, file.load, path))
            self.assertIn(f"{path}:{line}: ", error)
            self.assertIn(said, error)
        for old, new, said in (
            ("gpu: 2, profile: 1g.10gb", "gpu: 0, profile: 1g.10gb", "one profile a GPU"),
            ("gpu: 2, profile: 1g.10gb", "gpu: 2, profile: 2g.20gb", "a number of its own"),
            (
                'vf, first_vf: "0000:3a',
                'mdev, first_vf: "0000:3a',
                "One flavor cannot ask for both",
            ),
            ('"20b5"', '"26b9"', "has no MIG. Share it"),
            ('"20b5"', '"ffff"', "Add count."),
            ('"10de"', '"1002"', "not a whole GPU of NVIDIA's"),
            ("meshes:\n      - [0, 1]", "whole:\n      - [1, 2]", "Slice all of them, or none"),
            ("version: 3", "version: 2", "has slices, which this version lacks"),
        ):
            self.assertRefuses(said, "show", MIG.replace(old, new))


class TestSliceCommand(base.TestCase):
    def edit(self, text, *args):
        path = self.save(text)
        self.command("slice", path, *args, "--apply")
        return path.read_text(), file.load(path)

    def test_one_host_leaves_its_kind_and_comes_back(self):
        text, changed = self.edit(WHOLE, "hgx-2", "--cheapest", 2, "--into", "1G.10gb", *FLAGS)
        self.assertEqual({}, slicings(changed.kind_of("hgx-1")))
        self.assertEqual(
            {
                n: Slicing("1g.10gb", 7, 1074, "vf", f"0000:{b}:00.2")
                for n, b in ((0, 18), (2, "3a"))
            },
            slicings(changed.kind_of("hgx-2")),
        )
        again, _ = self.edit(text, "hgx-2", "--gpu", "0,2", "--whole")
        self.assertEqual(WHOLE.replace("version: 1", "version: 3"), again)

    def test_a_whole_kind_keeps_its_text_and_hears_of_cheaper_gpus(self):
        hosts = ("hgx-1", "hgx-2")
        text, _ = self.edit(WHOLE, *hosts, "--gpu", "0,4", "--into", "20c", *FLAGS)
        self.assertTrue(text.startswith(WHOLE.replace("version: 1", "version: 3")), text)
        self.assertIn("Slicing GPU 0, 2 instead would leave more groups whole.", self.stderr)

    def test_unlinked_gpus_are_cheapest(self):
        text = (base.EXAMPLES / "pcie-bridged.yaml").read_text()
        _, changed = self.edit(text, "pcie-1", "--cheapest", 2, "--into", "3g.40gb", *FLAGS)
        self.assertEqual([4, 5], list(slicings(changed.kinds[0])))

    def test_what_is_unknown_or_impossible_changes_nothing(self):
        path = self.save(WHOLE)
        for args, said in (
            ("--gpu 0 --into 1g.10gb --vf-offset 2", "Give --vgpu-type"),
            ("--gpu 0 --into 1g.10gb --vgpu-type 5", "Give --vf-offset"),
            ("--gpu 0 --into 2g.20gb --count 4", "at most 3 of 2g.20gb"),
            ("--gpu 8 --whole", "has no GPU 8"),
            ("--cheapest 9 --into 4q", "has 8 whole GPUs"),
        ):
            self.assertRefuses(said, "slice", path, "hgx-1", *args.split(), "--apply")
        self.assertEqual(WHOLE, path.read_text())

    def test_a_host_that_is_described_anew_keeps_its_slices(self):
        path = self.save(MIG)
        self.command("add", path, HGX.topo(), HGX.xml(), "--host", "mig-1", "--replace", "--apply")
        self.assertEqual([0, 2], list(slicings(file.load(path).kind_of("mig-1"))))


class TestGraphicsOnMig(base.TestCase):
    """The RTX PRO 6000, whose profiles have attributes and whose instances can be shared."""

    CARD = WHOLE.replace('"2330"', '"2bb5"').replace("81559", "97887").replace("h100\n", "rtx\n")
    UNKNOWN_CARD = CARD.replace('"2bb5"', '"2fff"')

    def slice(self, text, *args):
        self.path = self.save(text)
        self.command("slice", self.path, "hgx-1", "hgx-2", "--gpu", 0, *args, "--apply")
        return file.load(self.path).kinds[0].sliced[0]

    def refuse(self, said, text, *args):
        self.assertRefuses(said, "slice", text, "hgx-1", "--gpu", 0, "--vf-offset", 2, *args)

    def render(self, *args):
        return self.command("render", self.path, "--host", "hgx-1", *args)

    def test_what_a_types_name_stands_for(self):
        known = ["1g.24gb", "1g.24gb+gfx", "2g.48gb+gfx", "4g.96gb+gfx"]
        for name, profile in (
            ("DC-12Q", "12q"),
            ("DC-1-12Q", "1g.24gb+gfx/12q"),
            ("DC-1-2B", "1g.24gb+gfx/2b"),
            ("DC-2-24A", "2g.48gb+gfx/24a"),
            ("DC-1-24Q", "1g.24gb+gfx"),
            ("DC-1-24C", "1g.24gb"),
            ("DC-1-24CGFX", "1g.24gb+gfx"),
            ("DC-1-24CME", "1g.24gb+me"),
            ("DC-1-24CNOME", "1g.24gb-me"),
            ("DC-2-48CMEALL", "2g.48gb+me.all"),
        ):
            self.assertEqual(profile, slice_profiles.of_vgpu_type(f"{RTX} {name}", known), name)

    def test_types_that_share_an_instance_get_mig(self):
        listed = ("--from", rtx_types(), "--vf-offset", 2)
        sliced = self.slice(self.CARD, "--into", "1g.24gb+gfx/12q", *listed)
        self.assertEqual(Slicing("1g.24gb+gfx/12q", 8, 1558, "vf", "0000:18:00.2"), sliced.slicing)
        self.assertEqual(12 * 1024, sliced.each.memory_mib)
        name = slices.name_of(sliced.each.model)
        self.assertEqual(("rtx", True, True), (name.of, name.is_shared, name.is_mig))
        script = self.render("-f", "slices")
        self.assertIn("mig_mode 0000:18:00.0", script)
        self.assertIn("instances 0000:18:00.0 1g.24gb+gfx 4 ", script)
        self.assertIn("{1g.24gb+gfx: 4}", self.render("-f", "mig-parted"))
        self.assertEqual(8, self.render().count('"managed": "no"'))

        self.slice(self.CARD, "--into", "1g.24gb+gfx/12q", "--count", 3, *listed)
        self.assertIn("instances 0000:18:00.0 1g.24gb+gfx 2 ", self.render("-f", "slices"))
        self.assertEqual(1540, self.slice(self.CARD, "--into", "12q", *listed).slicing.vgpu_type)

    def test_a_type_that_runs_on_mig_is_never_taken_for_a_time_sliced_one(self):
        listed = ("--from", f"1558 : {RTX} DC-1-12Q\n")
        self.refuse("types are for 1g.24gb+gfx/12q.", self.CARD, "--into", "12q", *listed)
        self.refuse("No input gives the one vGPU", self.UNKNOWN_CARD, "--into", "12q", *listed)
        for profile in ("12q", "1g.24gb+gfx"):
            said = f"1558 makes slices of 1g.24gb+gfx/12q, not of {profile}."
            self.refuse(said, self.CARD, "--into", profile, "--vgpu-type", 1558, *listed)

    def test_each_attribute_is_read_and_is_a_model_of_its_own(self):
        models = set()
        for profile, count, vgpu_type in (
            ("1g.24gb", 4, 1560),
            ("1g.24gb-me", 4, 1560),
            ("1g.24gb+me", 1, 1590),
            ("1g.24gb+gfx", 4, 1561),
            ("2g.48gb+me.all", 1, 1572),
        ):
            table = f"|   0  MIG {profile} 67     {count}/{count}      23.12      No |\n"
            for text, more in ((self.CARD, ()), (self.UNKNOWN_CARD, (table,))):
                sliced = self.slice(
                    text, "--into", profile, "--vf-offset", 2, "--from", rtx_types(), *more
                )
                expected = Slicing(profile, count, vgpu_type, "vf", "0000:18:00.2")
                self.assertEqual(expected, sliced.slicing)
            self.assertIn(f" {profile} {count} ", self.render("-f", "slices"))
            name = traits.model_name(sliced.each.placement_class)
            self.assertEqual("rtx", slices.gpu_model(name))
            models.add(name)
        self.assertEqual(5, len(models))

    def test_more_slices_than_fit_are_refused(self):
        no_memory = self.CARD.replace("      memory_mib: 97887\n", "")
        for text, profile, count, said in (
            (self.CARD, "1g.24gb", 7, "at most 4 of 1g.24gb, not 7."),
            (self.UNKNOWN_CARD, "1g.24gb", 5, "at most 4 of 1g.24gb, not 5."),
            (no_memory.replace("2bb5", "2338"), "1g.24gb", 7, "at most 4 of 1g.24gb, not 7."),
            (no_memory, "24q", 7, "at most 4 of 24q, not 7."),
            (self.CARD, "1g.24gb+gfx/12q", 9, "at most 8 of"),
            (self.UNKNOWN_CARD, "1g.24gb+me.all", 2, "at most 1 of"),
            (self.UNKNOWN_CARD, "7g.141gb", 1, "too little memory"),
            (self.CARD, "1g.24gb+gfx/48q", 1, "no room for two slices"),
            (WHOLE, "1g.10gb/5c", 2, "cannot share a MIG instance"),
        ):
            self.refuse(said, text, "--into", profile, "--count", count, "--vgpu-type", 1)
        # The names of real profiles add up to a little more than the card has.
        nvl = self.CARD.replace("2bb5", "2321").replace("97887", "95830")
        sliced = self.slice(nvl, "--into", "1g.24gb", "--count", 4, *FLAGS)
        self.assertEqual(4, sliced.slicing.count)

    def test_a_stored_file_with_too_many_opens_but_is_not_rendered(self):
        self.slice(self.CARD, "--into", "1g.24gb", *FLAGS)
        stored = self.path.read_text().replace("count: 4", "count: 7")
        path, said = self.save(stored), "GPU 0 (rtx) holds at most 4 of 1g.24gb, not 7."
        self.command("show", path)
        self.assertIn(said, self.stderr)
        line = stored[: stored.index("count: 7")].count("\n") + 1
        self.assertRefuses(f"{path}:{line}: {said}", "render", path, "--host", "hgx-1")
        self.slice(stored, "--into", "1g.24gb", *FLAGS)
        self.assertEqual(4, self.render().count('"managed": "no"'))


class TestReading(HostTestCase):
    HIDDEN = dataclasses.replace(HGX, mig=(0,), links=[p for p in HGX.links if 0 not in p])
    LSPCI = HGX.lspci(
        "\tCapabilities: [bcc v1] SR-IOV\n\t\tVF offset: 2, stride: 1, Device ID: 2330\n"
    )

    def test_saved_output_of_a_board_with_one_gpu_in_mig_mode(self):
        saved = (self.HIDDEN.topo(), self.HIDDEN.xml(), self.LSPCI, "--host", "h")
        made = instances(*[(0, "3g.40gb")] * 2)
        kind = self.kind("import", made + made, CREATABLE, *saved)
        self.assertEqual({0: Slicing("3g.40gb", 2, 1076, "vf", "0000:18:00.2")}, slicings(kind))
        self.assertEqual(sorted(map(tuple, HGX_SETS)), sorted(kind.sets))

        self.assertEqual({}, slicings(self.kind("import", made, *saved)))
        self.assertIn("It is written as whole", self.stderr)
        self.assertRefuses("is cut off", "import", made[:-12] + "\n", *saved)
        self.assertRefuses(
            "no other input has a GPU 9", "import", instances((9, "1g.10gb")), *saved
        )

    def test_a_host_without_mig_may_save_the_same_commands(self):
        saved = (HGX.topo(), HGX.xml(), "--host", "h")
        whole = self.kind("import", *saved)
        for said in (
            "No MIG-enabled devices found.\n",
            "No MIG-supported devices found.\n",
            "No GPU instances found: Not Found\n",
        ):
            self.assertEqual(whole, self.kind("import", said, *saved))

    def write(self, address, name, text):
        path = self.fake.sysfs / "bus/pci/devices" / address / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def test_discovery_and_the_check(self):
        host = self.host(self.HIDDEN)
        host.program(
            "nvidia-smi",
            {
                "mig -lgip": "GPU 0 Profile ID 9 Placements: {0,4}:4",
                "mig -lgi": instances(*[(0, "3g.40gb")] * 2),
            },
        )
        host.device("0000:18:00.0", sriov_numvfs=3, sriov_offset=2)
        for function, current in ((2, 1076), (3, 1076), (4, 0)):
            host.device(f"0000:18:00.{function}", HGX.ids, physfn="0000:18:00.0")
            self.write(f"0000:18:00.{function}", "nvidia/current_vgpu_type", f"{current}\n")
        kind = self.discover()
        self.assertEqual({0: Slicing("3g.40gb", 2, 1076, "vf", "0000:18:00.2")}, slicings(kind))
        self.assertEqual("", "".join(line for line in self.stderr.splitlines() if "numvfs" in line))

        path = self.save(self.command("discover", *self.here))
        self.command("check", path, *self.here)
        self.write("0000:18:00.3", "nvidia/current_vgpu_type", "0\n")
        said = self.command("check", path, *self.here, "-f", "value", exits=1)
        self.assertIn("0000:18:00.3 has no vGPU type 1076 of form vf", said)
        self.write("0000:18:00.4", "nvidia/current_vgpu_type", "1076\n")
        self.assertRefuses("not on its first 2 virtual functions", "discover", *self.here)

    def test_discovery_of_vgpus_that_share_their_instances(self):
        card = dataclasses.replace(self.HIDDEN, ids="10de:2bb5")
        host = self.host(card)
        made = instances(*[(0, "1g.24gb+gfx")] * 2)
        host.program("nvidia-smi", {"mig -lgip": "No MIG-enabled devices found.", "mig -lgi": made})
        host.device("0000:18:00.0", card.ids, sriov_numvfs=5, sriov_offset=2)
        for function, current in ((2, 1558), (3, 1558), (4, 1558), (5, 1558), (6, 0)):
            host.device(f"0000:18:00.{function}", card.ids, physfn="0000:18:00.0")
            self.write(f"0000:18:00.{function}", "nvidia/current_vgpu_type", f"{current}\n")
        self.assertEqual({}, slicings(self.discover("--partitions", card.fmpm())))
        self.assertIn("Several vGPUs share each 1g.24gb+gfx of GPU 0", self.stderr)
        self.write("0000:18:00.6", "nvidia/creatable_vgpu_types", rtx_types())
        self.assertEqual(
            {0: Slicing("1g.24gb+gfx/12q", 4, 1558, "vf", "0000:18:00.2")},
            slicings(self.discover("--partitions", card.fmpm())),
        )

    def test_saved_instances_with_an_attribute(self):
        card = dataclasses.replace(self.HIDDEN, ids="10de:2bb5")
        lspci = self.LSPCI.replace("2330", "2bb5")
        for profile, count in (("1g.24gb-me", 4), ("2g.48gb+me.all", 1), ("1g.24gb+gfx", 4)):
            made = instances(*[(0, profile)] * count)
            saved = (made, rtx_types(), card.topo(), card.xml(), card.fmpm(), lspci, "--host", "h")
            found = slicings(self.kind("import", *saved))[0]
            self.assertEqual((profile, count), (found.profile, found.count))

    def test_the_form_is_read_from_sysfs(self):
        host = self.host(dataclasses.replace(BRIDGED, mig=(4,)))
        gpu = BRIDGED.address(4)
        host.program(
            "nvidia-smi",
            {
                "mig -lgip": "GPU 0 Profile ID 9 Placements: {0,4}:4",
                "mig -lgi": instances((4, "7g.80gb")),
            },
        )
        host.device(f"{gpu[:-1]}4", BRIDGED.ids, physfn=gpu)
        self.write(f"{gpu[:-1]}4", "mdev_supported_types/nvidia-703/name", "GRID A100D-7-80C\n")
        self.assertEqual(
            {4: Slicing("7g.80gb", 1, 703, "mdev", f"{gpu[:-1]}4")}, slicings(self.discover())
        )

    def surveyed(self, *names):
        found = survey.Survey(self.fail)
        for name in names:
            self.assertTrue(readers.read(self.sample(f"mig/{name}").read_text(), name, found))
        return found

    def test_real_tables_agree_with_the_built_in_ones(self):
        (gpu, *_) = file.load(base.EXAMPLES / "hgx-h100.yaml").kinds[0].gpus
        for name, product, count in (
            ("h100-sxm", "2330", 7),
            ("h100-pcie", "2331", 7),
            ("a100-40gb", "20b0", 5),
        ):
            (listed,) = self.surveyed(f"{name}.lgip.txt", f"{name}.lgipp.txt").mig_profiles.values()
            of_product = dataclasses.replace(gpu, product_id=product)
            self.assertEqual(count, len(listed))
            self.assertEqual(
                {each: slice_profiles.most(of_product, each) for each in listed}, listed
            )

    def test_real_vgpu_types(self):
        found = self.surveyed("rtx6000-ada.creatable_vgpu_types.txt", "p4.mdevctl-types.txt")
        types = {
            t.number: (t.address, slice_profiles.of_vgpu_type(t.name), t.form)
            for t in found.vgpu_types
        }
        self.assertEqual((None, "12q", "vf"), types[947])
        self.assertEqual(("0000:01:00.0", "2b4", "mdev"), types[214])
        self.assertEqual((24, []), (len(types), [t for t in types.values() if not t[1]]))

    def test_a_real_gpu_with_two_profiles_is_refused(self):
        saved = (self.sample("mig/h100-pcie.lgi.txt"), self.HIDDEN.topo(), self.HIDDEN.xml())
        self.assertRefuses("both 1g.10gb and 3g.40gb", "import", *saved, "--host", "h")
