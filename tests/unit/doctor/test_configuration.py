"""Findings in nova.conf."""

import json
import random

import ddt

from nvlink_sched.fleet import snapshot
from tests import shell
from tests.unit.doctor import base
from tests.unit.doctor.base import ADDRESS, IDS, pci

PF = ', "device_type": "type-PF"'
CLASS = '"resource_class": "CUSTOM_GPU_H100"'


def line_of(text, part):
    return next(number for number, line in enumerate(text.split("\n"), 1) if part in line)


@ddt.ddt
class Aliases(base.TestCase):
    def test_rendered_files_are_healthy(self):
        self.assertEqual([], self.run_json("doctor", exits=0))
        self.assertEqual("Findings: 0.\n", self.said)

    @ddt.data("", ', "device_type": "type-PCI"')
    def test_device_type_gets_the_line_to_write(self, wrong):
        right = next(line for line in self.controller.split("\n") if line.startswith("alias"))
        self.edit(PF, wrong)
        found = self.finding("alias-device-type", "can never match")
        self.assertEqual(f"api.conf:{line_of(self.controller, 'alias')}", found["where"])
        self.assertEqual(f"Write: {right}", found["remedy"])

    @ddt.data(', "product_id": "20b0"', ', "traits": "CUSTOM_NVLINK,CUSTOM_NVLINK_SCHEDULER"')
    def test_other_aliases_that_never_match(self, more):
        self.edit(PF, PF + more)
        self.finding("alias-unmatched")

    def test_a_trait_that_no_gpu_has(self):
        self.edit('"CUSTOM_NVLINK"', '"CUSTOM_NVLINK,CUSTOM_FAST"')
        self.finding("alias-unmatched", "CUSTOM_FAST")

    def test_differs_names_both_files_and_lines(self):
        self.edit(PF, PF + ', "numa_policy": "preferred"', "h2")
        self.finding(
            "alias-differs",
            f"hosts/h2.conf:{line_of(self.computes['h2'], 'alias')}",
            f"api.conf:{line_of(self.controller, 'alias')}",
            "numa_policy",
        )

    def test_another_spelling_is_no_difference(self):
        self.edit(CLASS, '"numa_policy": "legacy", "resource_class": "gpu_h100"', "h2")
        self.assertHealthy()

    def test_missing_on_a_compute(self):
        self.edit('"name": "h100"', '"name": "other"', "h1")
        self.finding("alias-differs", "hosts/h1.conf", "missing")
        self.edit("alias = ", "# alias = ", "h1")
        remedy = self.finding("alias-missing", 'alias = {"name": "h100"')["remedy"]
        # It is the line that `config render` wrote, with the ids that keep NICs out of it.
        self.assertIn(remedy.partition("In [pci]: ")[2], self.controller.splitlines())

    def test_twice_and_without_class(self):
        self.controller += pci("alias", name="nic", **IDS) + pci("alias", name=" nic", **IDS)
        self.finding("alias-duplicate", "also at api.conf:")
        self.edit('" nic", "vendor_id": "10de"', '"other"', "api")
        self.finding("alias-no-class", "other")

    @ddt.data('[{"name": "a"}]', '{"name": "a", "address": "x"}', "{'name': 'a'}", "{}", "7")
    def test_invalid(self, value):
        self.controller += f"[pci]\nalias = {value}\n"
        self.finding("alias-invalid")

    @ddt.data(('{"name":\u00a0"a"}', "no-break space"), ('{"name": "a"} # b', "a comment"))
    @ddt.unpack
    def test_invalid_in_a_way_that_is_hard_to_see(self, value, cause):
        self.controller += f"[pci]\nalias = {value}\n"
        self.finding("alias-invalid", cause)

    def test_an_old_alias_that_bypasses_the_plugin(self):
        self.edit('"traits": "CUSTOM_NVLINK", ', "")
        self.finding("alias-unmanaged", "CUSTOM_GPU_H100 to [nvlink] resource_classes")
        self.controller += "[nvlink]\nresource_classes = CUSTOM_GPU_H100\n"
        self.assertHealthy()


@ddt.ddt
class DeviceSpecs(base.TestCase):
    def first(self, text):
        self.computes["h1"] = text + self.computes["h1"]

    @ddt.data(
        IDS,
        {"address": "*:*:00.*"},
        {"address": {"bus": "1[0-3]"}},
        {"vendor_id": "0x10DE"},
        {"address": ADDRESS[0], "traits": "CUSTOM_NVLINK"},
    )
    def test_a_wildcard_ahead_of_ours(self, fields):
        self.computes["h1"] += pci("device_spec", **fields)
        self.assertHealthy()
        self.first(pci("device_spec", **fields))
        self.finding("spec-shadowed", "hosts/h1.conf:2", "shadows our traits")

    def test_the_old_option_comes_first_wherever_it_stands(self):
        self.computes["h1"] += pci("passthrough_whitelist", **IDS)
        self.finding("spec-shadowed", "passthrough_whitelist comes first")

    def test_other_devices_and_made_up_tags_are_fine(self):
        self.first(pci("device_spec", vendor_id="15b3", physical_network="a", rack="7"))
        self.assertHealthy()

    def test_a_misspelt_key(self):
        self.computes["h1"] += pci("device_spec", adress=ADDRESS[0])
        self.finding("spec-unknown-key", "'adress'", "matches every device", "Spell it address")
        self.edit("adress", "slot", "h1")
        self.finding("spec-matches-all")
        self.edit(f'"slot": "{ADDRESS[0]}"', '"address": {"bus": "80", "func": "1"}', "h1")
        self.finding("spec-unknown-key", "'func'")

    @ddt.data(
        ("A, B", "into CUSTOM__B", "A,B"),
        ("CUSTOM_A ,B", "Placement rejects", "CUSTOM_A,B"),
        ("A,", "Placement rejects", "A"),
        ("custom_a-b", "Placement rejects", "custom_a_b"),
    )
    @ddt.unpack
    def test_trait_spelling(self, written, problem, mended):
        self.first(pci("device_spec", vendor_id="15b3", traits=written))
        self.finding("name-spelling", problem, f'"traits": "{mended}"')

    def test_standard_names_are_spelt_right(self):
        names = {"traits": "HW_NIC_SRIOV", "resource_class": "SRIOV_NET_VF"}
        self.first(pci("device_spec", vendor_id="15b3", **names))
        self.assertHealthy()

    @ddt.data({"address": "0000:18:00.8"}, {"devname": "eth0"}, {"traits": ["A"]}, {"address": 1})
    def test_invalid(self, fields):
        self.first(pci("device_spec", **fields))
        self.finding("spec-invalid", "hosts/h1.conf:2")

    def test_a_new_class_for_a_gpu_in_use(self):
        old = f'"{ADDRESS[0]}", {CLASS}'
        self.edit(old, old.replace("GPU_H100", "NEW"), "h1")
        self.finding("spec-class")
        self.cloud.server("job", "h1", [0])
        self.finding("class-in-use", ADDRESS[0], "would not start", also=["spec-class"])

    def test_traits_against_the_topology(self):
        self.computes["h1"] = self.computes["h1"].replace("SET_2_0", "SET_2_9")
        self.assertHealthy()
        self.edit("SET_2_9", "SET_2_1", "h1")
        self.finding("spec-traits", f"the set of 2 on {ADDRESS[0]}, {ADDRESS[2]} is missing")

    def test_a_wrong_address(self):
        self.edit(ADDRESS[3], "0000:99:00.0", "h1")
        self.finding("spec-missing", ADDRESS[3], also=["spec-stray"])

    @ddt.data("report_in_placement", "pci_in_placement")
    def test_placement_off(self, option):
        self.edit(f"{option} = true", f"{option} = false", "h1")
        self.finding("placement-off", f"{option} = true")

    @ddt.data(
        ("enabled_mdev_types", "", True),
        ("enabled_mdev_types", f"[mdev_Nvidia-1]\ndevice_addresses = {ADDRESS[1]}", True),
        ("enabled_vgpu_types", "[vgpu_nvidia-1]\ndevice_addresses = 0000:11:01.4", True),
        ("enabled_mdev_types", "[mdev_nvidia-1]\ndevice_addresses = 0000:84:00.0", False),
    )
    @ddt.unpack
    def test_also_a_vgpu(self, option, section, both):
        self.computes["h1"] += f"[devices]\n{option} = nvidia-1\n{section}\n"
        self.finding("gpu-also-vgpu", ADDRESS[1]) if both else self.assertHealthy()


@ddt.ddt
class Controllers(base.TestCase):
    @ddt.data(
        ("available_filters = nova.", "# ", "filters-unavailable", "Nova's own filters are gone"),
        ("available_filters = nvlink", "# ", "filters-unavailable", "cannot load NVLinkFilter"),
        ("\navailable_filters = nvlink", ",nvlink", "filters-unavailable", "one path a line"),
        ("NVLinkFilter,", "", "filter-missing", "NVLinkFilter is not"),
        ("PciPassthroughFilter,", "", "filter-missing", "PciPassthroughFilter is not"),
        ("NVLinkFilter,", "NUMATopologyFilter,NVLinkFilter,", "filter-order", "first"),
        ("NUMATopologyFilter", "NVLinkFilter", "filter-order", "once"),
        ("weight_classes", "# ", "weigher-missing", "NVLinkWeigher"),
        ("nova.scheduler.weights.all_weighers,", "", "weigher-missing", "Nova's own weighers"),
        ("pci_in_placement = true", "", "placement-off", "pci_in_placement"),
    )
    @ddt.unpack
    def test_scheduler(self, old, new, check, words):
        self.edit(old, new, "api")
        self.finding(check, words)

    def test_a_comment_after_a_value(self):
        self.edit("NUMATopologyFilter", "NUMATopologyFilter  # for pinning", "api")
        self.finding("option-invalid", "Item 8 of enabled_filters", "a line of its own")
        self.edit("true", "true  # GPUs", "api")
        self.finding("option-invalid", "neither true nor false", also=["placement-off"])

    def test_the_numa_filter_is_needed_only_for_numa_flavors(self):
        self.edit(",NUMATopologyFilter", "", "api")
        self.assertHealthy()
        self.offer(2, {"hw:mem_page_size": "large"})
        self.finding("filter-missing", "NUMATopologyFilter")

    def test_one_service_overrides_the_shared_file(self):
        own = self.tmp / "conductor.conf"
        own.write_text("[filter_scheduler]\npci_in_placement = no\n")
        (found,) = self.run_json("doctor", "--conductor", own)
        self.assertEqual(("placement-off", "conductor.conf:2"), (found["check"], found["where"]))

    def test_isolation(self):
        aggregates = (snapshot.Aggregate("nvlink-gpu-hosts", base.HOSTS),)
        self.finding("isolation-off", aggregates=aggregates)
        self.controller += "[scheduler]\nenable_isolated_aggregate_filtering = true\n"
        self.assertHealthy(aggregates=aggregates)

    def test_quota(self):
        limits = (snapshot.Limit("CUSTOM_GPU_H100", 4),)
        self.finding("quota-ignored", "legacy quotas", limits=limits)
        self.controller += "[quota]\ndriver = nova.quota.UnifiedLimitsDriver\n"
        self.assertHealthy(limits=limits)
        for version in ("2.96", "2.103"):
            self.finding("quota-ignored", "release 34", limits=limits, compute_version=version)
        self.assertHealthy(limits=(snapshot.Limit("VCPU", 4),), compute_version="2.96")

    def test_unified_limits_that_nobody_registered(self):
        none, servers = frozenset(), frozenset({"servers"})
        self.assertHealthy(default_limits=none)
        self.controller += "[quota]\ndriver = nova.quota.UnifiedLimitsDriver\n"
        self.finding("limit-unregistered", "limit on servers,", default_limits=none)
        self.assertHealthy(default_limits=servers)
        self.finding("limit-unregistered", "VCPU", default_limits=servers, compute_version="2.96")
        self.controller += "unified_limits_resource_strategy = ignore\n"
        self.finding("limit-unregistered", "class:CUSTOM_GPU_H100", default_limits=servers)


class Input(base.TestCase):
    def test_no_secret_is_printed(self):
        hidden = "[keystone_authtoken]\npassword = hunter2\n"
        reference = "${keystone_authtoken.password}"
        self.edit(PF + "}", "}\n  password = hunter2", "h1")
        self.edit("NVLinkFilter,", "\n  password = hunter2,", "api")
        self.edit(PF, f', "traits": "CUSTOM_NVLINK,CUSTOM_{reference}"', "api")
        self.controller += hidden + pci("alias", name=reference) + pci("alias", **{reference: "1"})
        self.computes["h2"] += hidden + pci("device_spec", traits=f" {reference}", adress="1")
        self.edit("CUSTOM_GPU_H100", reference, "h2")
        for form in ("table", "json", "csv"):
            out = self.view(self.cloud.snapshot(), "doctor", *self.arguments(), "-f", form, exits=1)
            self.assertIn("name-spelling", out)
            self.assertNotIn("hunter2", (out + self.said).lower())

    def test_says_what_it_could_not_check(self):
        topology, _, controller, *_ = self.arguments()
        done = shell.run("doctor", str(topology), "--no-cloud", "--api", str(controller))
        self.assertEqual((0, ""), (done.code, done.out))
        for part in ("the cloud", "nova-scheduler's", "h1, h2"):
            self.assertIn(part, done.err)

    def test_a_compute_is_named_by_its_file(self):
        self.computes["h2"] = "[DEFAULT]\nhost = h2\n" + self.computes["h2"]
        topology = self.arguments()[0]
        for given in (f"{self.tmp}/hosts/h2.conf", f"h2={self.tmp}/hosts/h2.conf"):
            self.view(self.cloud.snapshot(), "doctor", topology, "--compute", given)
            self.assertIn("the nova.conf of h1.", self.said)
        out = self.view(
            None, "doctor", topology, "--compute", f"h9={self.tmp}/hosts/h2.conf", exits=1
        )
        self.assertIn("the topology has no host h9", out)

    def test_unusable_input_is_one_line(self):
        (self.tmp / "empty").mkdir()
        (self.tmp / "bad.conf").write_text("[pci]\nhunter2\n")
        for words, said in (
            ([], "nothing to check"),
            (["--controller", self.tmp / "none.conf"], "cannot read"),
            (["--controller", self.tmp / "empty"], "no *.conf"),
            (["--computes", self.tmp / "empty"], "no HOST.conf"),
            (["--api", self.tmp / "bad.conf"], "bad.conf:2"),
        ):
            done = shell.run("doctor", "--no-cloud", *map(str, words))
            self.assertEqual((2, 1), (done.code, done.err.count("\n")), done.err)
            self.assertIn(said, done.err)
            self.assertNotIn("hunter2", done.err)

    def test_no_entry_crashes_it(self):
        rng = random.Random(5)
        keys = ["name", "address", "traits", "resource_class", "device_type", "devname", *IDS, ""]
        values = [None, 1, [], {}, {"bus": 1}, {"bus": "("}, "", " ", "*", "h100", "10de", "a:b.c"]
        for _ in range(40):
            for option in ("alias", "device_spec"):
                entry = {key: rng.choice(values) for key in rng.sample(keys, rng.randrange(4))}
                good = self.computes["h1"]
                self.computes["h1"] = f"[pci]\n{option} = {json.dumps(entry)}\n{good}"
                self.run_json("doctor")
                self.computes["h1"] = good
