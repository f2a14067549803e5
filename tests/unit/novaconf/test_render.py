import json
import re
import subprocess

import jinja2
import yaml
from jinja2 import nativetypes
from oslo_config import cfg

from nvlink_sched import exceptions
from nvlink_sched.model import traits
from nvlink_sched.novaconf import parsing, pci_entries
from nvlink_sched.topology import file
from tests.unit.topology import base
from tests.unit.topology.output import BRIDGED

HGX = base.EXAMPLES / "hgx-h100.yaml"
RAILS = base.EXAMPLES / "hgx-h100-rails.yaml"

EXISTING = """
[DEFAULT]
my_ip = 192.0.2.1
transport_url = rabbit://nova:secret@mq
[filter_scheduler]
available_filters = site.filters.Mine
enabled_filters = Mine, NUMATopologyFilter,
    NVLinkFilter
weight_classes = site.weights.Mine
[PCI]
alias = {"name": "nic",
  "vendor_id": "15b3", "product_id": "1021"}
device_spec = [{"vendor_id": "8086", "physical_network": "a$$my_ip-$my_ip"}]
device_spec = {"vendor_id": "10de", "traits": "nvlink_pair_0", "managed": "no"}
passthrough_whitelist = {"address": {"bus": "^c1$"}}
"""


def existing(**options):
    lines = (f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    return "[pci]\nreport_in_placement = true\n" + "".join(lines)


class RenderTestCase(base.TestCase):
    def as_nova_reads(self, *paths):
        conf = cfg.ConfigOpts()
        old = [cfg.DeprecatedOpt("passthrough_whitelist", "pci")]
        conf.register_opt(cfg.StrOpt("my_ip"))
        conf.register_opt(cfg.MultiStrOpt("alias"), "pci")
        conf.register_opt(cfg.MultiStrOpt("device_spec", deprecated_opts=old), "pci")
        conf.register_opt(cfg.BoolOpt("pci_in_placement"), "filter_scheduler")
        conf.register_opt(cfg.MultiStrOpt("available_filters"), "filter_scheduler")
        conf.register_opts(
            map(cfg.ListOpt, ("enabled_filters", "weight_classes")), "filter_scheduler"
        )
        conf.register_opts(
            [cfg.ListOpt("resource_classes"), cfg.BoolOpt("compute_plugin")], "nvlink"
        )
        conf([], default_config_files=list(map(str, paths)), default_config_dirs=[], use_env=False)
        return conf

    def render(self, *args):
        return self.as_nova_reads(self.save(self.command("render", *args)))

    def specs(self, *args):
        return [json.loads(each) for each in self.render(*args).pci.device_spec]


class TestRender(RenderTestCase):
    def test_controller(self):
        conf = self.render(HGX)
        filters = conf.filter_scheduler.enabled_filters
        self.assertEqual(
            ["NVLinkFilter", "PciPassthroughFilter", "NUMATopologyFilter"],
            [filters[0], *filters[-2:]],
        )
        alias = {"name": "h100", "resource_class": "CUSTOM_GPU_H100", "traits": "CUSTOM_NVLINK"}
        alias.update(vendor_id="10de", device_type="type-PF")
        self.assertEqual([alias], [*map(json.loads, conf.pci.alias)])

    def test_compute(self):
        conf = self.render(HGX, "--host", "hgx-1")
        self.assertTrue(conf.filter_scheduler.pci_in_placement)
        self.assertTrue(conf.nvlink.compute_plugin)
        members = {}
        for index, spec in enumerate(map(json.loads, conf.pci.device_spec)):
            for trait in spec["traits"].split(","):
                members.setdefault(trait, []).append(index)
        self.assertEqual([1, 3], members["CUSTOM_NVLINK_SET_2_1"])
        self.assertEqual([4, 5, 6, 7], members["CUSTOM_NVLINK_SET_4_1"])
        self.assertEqual(list(range(8)), members["CUSTOM_NVLINK_MEMORY_MIB_81559"])

    def test_each_host_gets_its_own_clique(self):
        for rack in (1, 2):
            text = self.command(
                "render", base.EXAMPLES / "nvl72.yaml", "--host", f"rack{rack}-tray1"
            )
            self.assertEqual(4, text.count(f"CUSTOM_NVLINK_CLIQUE_RACK{rack},"))

    def test_unknown_host(self):
        self.assertRefuses("no host 'hgx1'. It has hgx-1", "render", HGX, "--host", "hgx1")

    def test_vfio(self):
        audio = "0000:18:00.1 Audio device [0403]: NVIDIA Corporation Audio [10de:1aef]\n"
        topology = self.command("import", BRIDGED.topo(), BRIDGED.csv(), BRIDGED.lspci() + audio)
        modprobe = self.command("render", topology, "--host", "any", "-f", "modprobe")
        self.assertIn("\noptions vfio-pci ids=10de:1aef,10de:20b5\n", modprobe)
        self.assertIn("\nsoftdep snd_hda_intel pre: vfio-pci\n", modprobe)
        driverctl = self.command("render", topology, "--host", "any", "-f", "driverctl")
        self.assertEqual(7, driverctl.count("\ndriverctl set-override 0000:"))

    def test_grace_gpus_get_their_own_driver(self):
        args = base.EXAMPLES / "nvl72.yaml", "--host", "rack1-tray1", "-f"
        driverctl = self.command("render", *args, "driverctl")
        self.assertIn("\ndriverctl set-override 0008:01:00.0 nvgrace_gpu_vfio_pci\n", driverctl)
        modprobe = self.command("render", *args, "modprobe")
        self.assertIn("\ninstall nvgrace_gpu_vfio_pci for device in 0008:01:00.0 0009:", modprobe)
        self.assertIn("\nsoftdep nvidia pre: nvgrace_gpu_vfio_pci\n", modprobe)
        self.assertNotIn("vfio-pci", driverctl + modprobe)
        self.assertEqual(driverctl, self.command("render", *args, "bind"))
        self.assertIn("Nova gives it none of these", self.stderr)

    def test_gpus_behind_nvswitches_are_left_to_libvirt(self):
        def bound(*args):
            return re.findall("set-override 0000:(..)", self.command("render", *args))

        self.assertEqual([], bound(HGX, "--host", "hgx-1", "-f", "bind"))
        rails = RAILS, "--host", "rails-1", "-f"
        self.assertEqual(["19", "29", "3b", "5c", "9b", "aa", "bb", "da"], bound(*rails, "bind"))
        self.assertEqual("", self.stderr)
        self.assertEqual(16, len(bound(*rails, "driverctl")))
        self.assertIn("use --format bind", self.stderr)
        for option in ("--never-split", "--whole-host"):
            bridged = self.command("import", BRIDGED.topo(), BRIDGED.csv(), option)
            self.assertEqual(6, len(bound(bridged, "--host", "any", "-f", "bind")))


class TestExisting(RenderTestCase):
    def test_the_scheduler_keeps_what_it_had(self):
        conf = self.render(HGX, "--nova-conf", EXISTING)
        scheduler = conf.filter_scheduler
        self.assertEqual(
            ["NVLinkFilter", "Mine", "NUMATopologyFilter", "PciPassthroughFilter"],
            scheduler.enabled_filters,
        )
        self.assertEqual("site.filters.Mine", scheduler.available_filters[1])
        self.assertEqual(
            ["site.weights.Mine", "nvlink_sched.scheduler.all_weighers"], scheduler.weight_classes
        )
        self.assertEqual(["nic", "h100"], [json.loads(each)["name"] for each in conf.pci.alias])

    def test_devices_stay_behind_ours_and_mean_the_same(self):
        text = self.command("render", HGX, "--host", "hgx-1", "--nova-conf", EXISTING)
        self.assertIn(":15: delete passthrough_whitelist", self.stderr)
        self.assertNotIn("secret", text)
        conf = self.as_nova_reads(self.save("[DEFAULT]\nmy_ip = 192.0.2.9\n" + text))
        specs = [json.loads(each) for each in conf.pci.device_spec]
        self.assertEqual(
            [
                {"address": {"bus": "^c1$"}},
                {"vendor_id": "8086", "physical_network": "a$my_ip-192.0.2.1"},
                {"vendor_id": "10de", "traits": "nvlink_pair_0", "managed": "no"},
            ],
            specs[8:],
        )
        self.assertEqual(
            ("no", "nvlink_pair_0"), (specs[0]["managed"], specs[0]["traits"].split(",")[-1])
        )

    def test_rendering_over_its_own_output_changes_nothing(self):
        existing = EXISTING.replace("eth0", r"eth\u005c$$b")
        for args in ((), ("--host", "hgx-1")):
            once = self.command("render", HGX, *args, "--nova-conf", existing)
            self.assertEqual(once, self.command("render", HGX, *args, "--nova-conf", once))

    def test_a_gpu_that_left_the_topology_is_kept_outside_every_group(self):
        old = self.command("render", HGX, "--host", "hgx-1").replace("0000:18:", "0000:19:")
        specs = self.render(HGX, "--host", "hgx-1", "--nova-conf", old).pci.device_spec
        self.assertEqual(9, len(specs))
        self.assertIn("0000:19:", specs[8])
        self.assertNotIn("_SET_", specs[8])

    def test_aliases_that_nova_would_reject_are_refused(self):
        nic = {"name": "nic", "vendor_id": "15b3", "product_id": "1021"}
        output = self.folder / "out"
        for second, said in (
            ({**nic, "product_id": "101b"}, "two aliases of one name. Keep one."),
            ({**nic, "name": " nic ", "numa_policy": "required"}, "two aliases of one name"),
            ({"name": "other", "vendor_id": "15b3"}, "Add the resource_class of its devices"),
            ({**nic, "name": "other", "address": "0000:01:00.0"}, "has no key address"),
            ({**nic, "name": "other", "product_id": 1021}, "product_id must be a string"),
            ({"resource_class": "CUSTOM_DISK"}, "it has no name"),
        ):
            old = self.save(f"[pci]\nalias = {json.dumps(nic)}\nalias = {json.dumps(second)}\n")
            for more in ((), ("--host", "hgx-1"), ("-f", "kolla", "--output-dir", output)):
                self.assertRefuses(said, "render", HGX, "--nova-conf", old, *more)
                self.assertIn(f"{old}:3: ", self.stderr)
        self.assertFalse(output.exists())

    def test_an_alias_that_is_only_repeated_is_written_once(self):
        nic = {"name": "nic", "vendor_id": "15b3", "product_id": "1021"}
        first, second = (
            f"[pci]\nalias = {json.dumps(nic, sort_keys=in_order)}\n" for in_order in (False, True)
        )
        text = self.command("render", HGX, "--nova-conf", first, "--nova-conf", second)
        self.assertEqual(1, text.count('"name": "nic"'))

    def test_a_device_spec_that_nova_would_reject_is_refused(self):
        old = '[pci]\ndevice_spec = {"address": "0000:01:00.9"}\n'
        said = ":2: Nova rejects this device_spec: a number in its address"
        self.assertRefuses(said, "render", HGX, "--host", "hgx-1", "--nova-conf", old)

    def test_an_alias_in_use_is_never_rewritten(self):
        alias = {
            "name": "h100",
            "vendor_id": "10de",
            "product_id": "2330",
            "device_type": "type-PF",
        }
        old = f"[pci]\nalias = {json.dumps(alias)}\n"
        self.assertRefuses(":2: alias h100 asks for class", "render", HGX, "--nova-conf", old)
        self.command("render", HGX, "--nova-conf", old.replace("h100", "gpu"))
        self.assertIn("alias 'gpu' asks for class", self.stderr)

        adopted = HGX.read_text().replace(
            "h100\n      v", "h100\n      resource_class: CUSTOM_PCI_10DE_2330\n      v"
        )
        conf = self.render(adopted, "--nova-conf", old)
        self.assertEqual([alias], [json.loads(each) for each in conf.pci.alias])
        self.assertEqual(["CUSTOM_PCI_10DE_2330"], conf.nvlink.resource_classes)
        self.assertRefuses(
            "cannot match", "render", adopted, "--nova-conf", old.replace("PF", "PCI")
        )

    def test_a_reported_gpu_keeps_its_class(self):
        old = '[pci]\nreport_in_placement = True\ndevice_spec = {"address": "*:2A:00.*"}\n'
        self.assertRefuses(
            ":3: this reports GPU 0000:2a:00.0 as 'CUSTOM_PCI_10DE_2330'",
            *("render", HGX, "--host", "hgx-1", "--nova-conf", old),
        )

    def test_a_standard_class_and_trait_stay_standard(self):
        spec = {"vendor_id": "10de", "resource_class": "pgpu", "traits": "HW_GPU_API_VULKAN,mine"}
        alias = {"name": "h100", "resource_class": "PGPU", "device_type": "type-PF"}
        old = existing(device_spec=spec, alias=alias)
        args = "--host", "hgx-1", "--nova-conf", old
        self.assertRefuses("reports GPU 0000:18:00.0 as 'PGPU'", "render", HGX, *args)

        adopted = HGX.read_text().replace("model: h100", "model: h100\n      resource_class: PGPU")
        specs = self.specs(adopted, *args)
        self.assertEqual({"PGPU"}, {each["resource_class"] for each in specs[:8]})
        self.assertEqual(["PGPU"], self.render(adopted, "--nova-conf", old).nvlink.resource_classes)
        self.assertEqual(["HW_GPU_API_VULKAN", "CUSTOM_MINE"], pci_entries.traits(spec))
        self.assertRefuses("a standard class of devices", "render", adopted.replace("PGPU", "VCPU"))

    def test_an_offered_companion_is_tied_to_its_card(self):
        audio = "".join(
            f"{BRIDGED.address(index)[:-1]}1 Audio device [0403]: NVIDIA Audio [10de:1aef]\n"
            for index in (0, 2)
        )
        topology = self.command("import", BRIDGED.topo(), BRIDGED.csv(), BRIDGED.lspci() + audio)
        self.assertNotIn("_CARD_", self.command("render", topology, "--host", "any"))

        offer = {"product_id": "1aef", "resource_class": "audio", "traits": "mine"}
        args = topology, "--host", "any", "--nova-conf"
        specs = self.specs(*args, existing(device_spec=offer))
        self.assertEqual(
            {
                "address": BRIDGED.address(2)[:-1] + "1",
                "resource_class": "audio",
                "traits": "CUSTOM_NVLINK_CARD_2,mine",
            },
            specs[7],
        )
        self.assertEqual(
            [0, None, 2, None, None, None, 0, 2, None],
            [traits.numbered(traits.CARD, pci_entries.traits(spec)) for spec in specs],
        )
        once = self.command("render", *args, existing(device_spec=offer))
        self.assertEqual(once, self.command("render", *args, once))


class TestRails(RenderTestCase):
    HOST = RAILS, "--host", "rails-1"
    ALIASES = [
        {
            "name": "h100",
            "resource_class": "CUSTOM_GPU_H100",
            "traits": "CUSTOM_NVLINK",
            "device_type": "type-PF",
            "vendor_id": "10de",
            "product_id": "2330",
        },
        {
            "name": "cx7",
            "resource_class": "CUSTOM_NIC_CX7",
            "device_type": "type-PF",
            "vendor_id": "15b3",
            "product_id": "1021",
        },
    ]

    def aliases(self, *args):
        return [json.loads(each) for each in self.render(*args).pci.alias]

    def test_nics_and_aliases(self):
        specs = self.specs(*self.HOST)
        self.assertEqual(
            {
                "address": "0000:aa:00.0",
                "vendor_id": "15b3",
                "product_id": "1021",
                "resource_class": "CUSTOM_NIC_CX7",
                "traits": "CUSTOM_NVLINK_MODEL_CX7,CUSTOM_NVLINK_RAIL_5,CUSTOM_NVLINK_NUMA_1",
            },
            specs[13],
        )
        self.assertEqual(
            [*range(8), *range(8)],
            [traits.numbered(traits.RAIL, pci_entries.traits(spec)) for spec in specs],
        )
        self.assertEqual(self.ALIASES, self.aliases(RAILS))
        for form in ("kolla", "helm", "osa"):
            text = self.command("render", *self.HOST, "-f", form)
            self.assertEqual(9, text.count("CUSTOM_NIC_CX7"), form)

    def test_a_model_of_several_products_is_told_from_nics_by_its_vendor(self):
        mixed = HGX.read_text().replace('"2330"', '"2339"')
        alias = self.aliases(RAILS, mixed)[0]
        self.assertEqual(("10de", None), (alias["vendor_id"], alias.get("product_id")))

    def test_a_cloud_without_rails_gets_them(self):
        old = self.command("render", HGX, "--host", "hgx-1")
        text = self.command("render", *self.HOST, "--nova-conf", old)
        self.assertIn("alias 'h100' gets PCI ids", self.stderr)
        self.assertEqual(self.command("render", *self.HOST), text)
        self.assertEqual(text, self.command("render", *self.HOST, "--nova-conf", text))
        self.assertNotIn("alias", self.stderr)

    def test_a_nic_inherits_as_a_gpu_does(self):
        spec = {"vendor_id": "15b3", "traits": "fast", "managed": "no"}
        args = "--nova-conf", existing(device_spec=spec)
        self.assertRefuses(
            "reports NIC 0000:19:00.0 as 'CUSTOM_PCI_15B3_1021'", "render", *self.HOST, *args
        )
        adopted = RAILS.read_text().replace(
            "cx7", "cx7\n      resource_class: CUSTOM_PCI_15B3_1021"
        )
        nic = self.specs(adopted, *self.HOST[1:], *args)[8]
        self.assertEqual(("no", "fast"), (nic["managed"], nic["traits"].split(",")[-1]))

    def test_a_nic_that_left_the_topology_is_on_no_rail(self):
        old = self.command("render", *self.HOST).replace("0000:19:", "0000:1f:")
        stray = self.specs(*self.HOST, "--nova-conf", old)[16]
        self.assertEqual("CUSTOM_NVLINK_MODEL_CX7,CUSTOM_NVLINK_NUMA_0", stray["traits"])

    def test_neutron_keeps_its_nics(self):
        nics = {nic.address for nic in file.load(RAILS).kinds[0].nics}
        for entry, left_out in (
            ({"address": "0000:29:00.0"}, {"0000:29:00.0"}),
            ({"address": "0000:29:00.0", "product_id": "101e"}, {"0000:29:00.0"}),
            ({"address": {"bus": "29", "function": "[2-7]"}}, {"0000:29:00.0"}),
            ({"vendor_id": "15b3", "product_id": "101e"}, nics),
            ({"vendor_id": "15b3", "product_id": "101d"}, set()),
            ({"vendor_id": "8086"}, set()),
        ):
            entry["physical_network"] = "physnet1"
            args = *self.HOST, "--nova-conf", existing(device_spec=entry)
            *ours, last = self.specs(*args)
            self.assertEqual(entry, last)
            self.assertEqual(nics - left_out, {spec["address"] for spec in ours[8:]}, entry)
            self.assertEqual(len(left_out), self.stderr.count("to Neutron"))
            for form in ("modprobe", "driverctl"):
                text = self.command("render", *args, "-f", form)
                self.assertEqual(left_out, {nic for nic in nics if nic not in text})

    def test_a_neutron_nic_without_an_address_is_refused(self):
        old = existing(device_spec={"devname": "ens1", "physical_network": "physnet1"})
        self.assertRefuses(
            ":3: this names a NIC by devname", "render", *self.HOST, "--nova-conf", old
        )

    def test_kollas_sriov_entry_is_refused_on_a_host_without_rails_too(self):
        old = existing(passthrough_whitelist=[{"devname": "ens1", "physical_network": "physnet1"}])
        self.assertRefuses(
            "Give its PCI address", "render", HGX, "--host", "hgx-1", "--nova-conf", old
        )

    def test_nics_are_never_bound_by_their_ids(self):
        text = self.command("render", *self.HOST, "-f", "modprobe")
        self.assertIn("\noptions vfio-pci ids=10de:2330\n", text)
        self.assertIn("\nsoftdep mlx5_core pre: vfio-pci\n", text)

        for address in ("0000:19:00.0", "0000:1f:00.0"):
            self.save("", f"bus/pci/devices/{address}/driver_override")
        command = text.partition("\ninstall vfio-pci ")[2].splitlines()[0]
        command = command.replace("/sys", str(self.folder)).replace("/sbin/modprobe", "echo")
        done = subprocess.run(["sh", "-c", command], capture_output=True, text=True)
        self.assertEqual("--ignore-install vfio-pci\n", done.stdout)
        overrides = sorted(self.folder.rglob("driver_override"))
        self.assertEqual(["vfio-pci\n", ""], [path.read_text() for path in overrides])


class TestDeployers(RenderTestCase):
    def files(self, form):
        listed = self.command("render", HGX, "-f", form, "--output-dir", self.folder / form)
        return [path[len(f"{self.folder / form}/") :] for path in listed.splitlines()]

    def test_kolla(self):
        files = self.files("kolla")
        self.assertEqual(files, self.files("kolla"))
        self.assertEqual(["nova/hgx-1/nova.conf", "nova/hgx-2/nova.conf"], files[4:])
        conf = self.as_nova_reads(self.folder / "kolla/nova/nova-scheduler.conf")
        self.assertIn("nova.scheduler.filters.all_filters", conf.filter_scheduler.available_filters)

    def test_an_operators_file_is_left_alone_and_nothing_is_written(self):
        mine = self.save("[libvirt]\n", "kolla/nova/hgx-2/nova.conf")
        self.assertRefuses(
            "left alone", "render", HGX, "-f", "kolla", "--output-dir", mine.parents[2]
        )
        self.assertEqual([mine], list(self.folder.rglob("*.conf")))
        self.assertEqual("[libvirt]\n", mine.read_text())

    def test_helm(self):
        conf = yaml.safe_load(self.command("render", HGX, "-f", "helm"))["conf"]
        hosts = conf["overrides"]["nova_compute"]["hosts"]
        self.assertEqual(["hgx-1", "hgx-2"], [host["name"] for host in hosts])
        self.assertEqual(
            {"type": "multistring", "values": self.render(HGX, "--host", "hgx-1").pci.device_spec},
            hosts[0]["conf"]["nova"]["pci"]["device_spec"],
        )
        self.assertEqual(
            "multistring", conf["nova"]["filter_scheduler"]["available_filters"]["type"]
        )

    def test_openstack_ansible(self):
        self.assertEqual("group_vars/nova_all.yml", self.files("osa")[0])
        host = yaml.safe_load((self.folder / "osa/host_vars/hgx-1.yml").read_text())
        self.assertEqual(
            self.render(HGX, "--host", "hgx-1").pci.device_spec, host["nova_device_spec"]
        )
        scheduler = host["nova_nova_conf_overrides"]["filter_scheduler"]
        ansible = nativetypes.NativeEnvironment(undefined=jinja2.StrictUndefined)
        ansible.filters.update(bool=bool, combine=lambda one, other: {**one, **other})
        for blazar in ([], ["BlazarFilter"]):
            role = {
                "nova_scheduler_default_filters": ["ComputeFilter", "NUMATopologyFilter"],
                "nova_scheduler_extra_filters": ["Mine"],
                "nova_blazar_scheduler_filters": ["BlazarFilter"],
                "nova_blazar_enabled": bool(blazar),
            }
            enabled, available = (
                ansible.from_string(scheduler[key]).render(role)
                for key in ("enabled_filters", "available_filters")
            )
            first = ["NVLinkFilter", "ComputeFilter", "NUMATopologyFilter", "Mine"]
            self.assertEqual([*first, *blazar, "PciPassthroughFilter"], enabled.split(","))
            self.assertEqual([None] * (2 + len(blazar)), list(available.values()))


class TestNovaConf(RenderTestCase):
    def test_agrees_with_oslo_config(self):
        later = '[pci]\ndevice_spec = "${my_ip} \\$x $"\n[filter_scheduler]\nweight_classes: a,b\n'
        paths = self.save(EXISTING, "d/1.conf"), self.save(later, "d/2.conf")
        ours, theirs = parsing.read(self.folder / "d"), self.as_nova_reads(*paths)
        self.assertEqual(theirs.pci.device_spec, [each.value for each in ours.device_specs()])
        for key in ("enabled_filters", "weight_classes"):
            self.assertEqual(
                theirs.filter_scheduler[key], ours.last("filter_scheduler", key).as_list()
            )
        self.assertEqual([15, 13, 14, 2], [each.line for each in ours.device_specs()])
        self.assertEqual(f"{paths[0]}:11", ours.aliases()[0].where)

    def test_refusals_name_the_line_but_not_its_text(self):
        growing = "".join(f"a{n} = " + f"$a{n + 1} " * 50 + "\n" for n in range(7))
        for text, message in (
            ("[DEFAULT]\n\nsecret\n", "nova.conf:3: No ':' or '='"),
            ("# a\nb = secret\n[pci]\n", "nova.conf:2: An option stands before"),
            ("[DEFAULT]\na = $b\nb = $a\n", "go in a circle"),
            (f"[DEFAULT]\n{growing}", "grow without bound"),
        ):
            error = str(self.assertRaises(exceptions.InputError, parsing.parse, text))
            self.assertIn(message, error)
            self.assertNotIn("secret", error)
