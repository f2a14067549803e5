"""Starts Nova's services on rendered config, with simulated libvirt and GPUs."""

import dataclasses
import json
import logging
import os
import sys
from unittest import mock

import fixtures
import nova.conf
from nova import context, objects
from nova.compute import manager
from nova.tests.fixtures import libvirt as fakelibvirt
from nova.tests.functional.libvirt import base
from nova.virt.libvirt import driver
from oslo_config import cfg
from oslo_messaging.rpc import dispatcher
from placement import deploy

from nvlink_sched import compute, conf
from nvlink_sched.model import topology
from nvlink_sched.novaconf import render
from tests import machines

CONF = nova.conf.CONF

NIC = {"vendor_id": "15b3", "product_id": "1021"}
NIC_BUS = 0x80
ALIASES = [
    {"name": "a100-by-class", "resource_class": "CUSTOM_GPU_A100", "traits": "CUSTOM_NVLINK"},
    {"name": "nic", **NIC, "device_type": "type-PCI"},
    {"name": "h100-by-id", "vendor_id": "10de", "product_id": "2330", "device_type": "type-PF"},
]


class Cloud(base.ServersTestBase):
    ADMIN_API = True
    CAST_AS_CALL = False
    microversion = "2.95"

    def setUp(self):
        self.useFixture(
            fixtures.MonkeyPatch("nova.pci.utils.is_physical_function", lambda *a: False)
        )
        conf.register_opts(CONF)
        self.kinds = {}
        self._specs = {}
        self.pinned = set()
        compute.install(self.pinned)
        self._keep_guest_xml()
        self._keep_guests_resized_in_place()
        self.busy = 0
        self._count_calls(dispatcher.RPCDispatcher, "dispatch")
        self._count_calls(manager.ComputeManager, "_do_build_and_run_instance")
        self._note_placements_config()
        super().setUp()
        # Nova's fixtures format every debug line and keep every notification, which is slow.
        logging.getLogger().setLevel(logging.INFO)
        self.flags(notification_format="unversioned", group="notifications")
        for notifier in (self.notifier.fake_notifier, self.notifier.fake_versioned_notifier):
            self.useFixture(fixtures.MockPatchObject(type(notifier), "_notify", lambda *a: None))
        self.ctxt = context.get_admin_context()
        for name, result in (("migrate_disk_and_power_off", "{}"), ("instance_on_disk", False)):
            target = f"nova.virt.libvirt.driver.LibvirtDriver.{name}"
            self.useFixture(fixtures.MonkeyPatch(target, lambda *a, _r=result, **k: _r))

    def _keep_guest_xml(self):
        """Older fake libvirts leave host devices out of the XML that they give back."""
        define = fakelibvirt.Domain.__init__

        def keep(domain, connection, xml, *args, **kwargs):
            define(domain, connection, xml, *args, **kwargs)
            domain.defined_as = xml

        self.useFixture(fixtures.MockPatchObject(fakelibvirt.Domain, "__init__", keep))

    def _keep_guests_resized_in_place(self):
        """The driver asks CONF.host whether a guest has left, and every host here shares one."""
        clean = driver.LibvirtDriver._cleanup_resize

        def clean_if_gone(host, ctxt, instance, *args, **kwargs):
            if instance.host != host._host.get_hostname():
                host._undefine_domain(instance)
                clean(host, ctxt, instance, *args, **kwargs)

        self.useFixture(
            fixtures.MockPatchObject(driver.LibvirtDriver, "_cleanup_resize", clean_if_gone)
        )

    def _note_placements_config(self):
        load = deploy.loadapp

        def note(config, *args, **kwargs):
            self.placement_config = config
            return load(config, *args, **kwargs)

        self.useFixture(fixtures.MockPatchObject(deploy, "loadapp", note))

    def _count_calls(self, owner, name):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            self.busy += 1
            try:
                return original(*args, **kwargs)
            finally:
                self.busy -= 1

        self.useFixture(fixtures.MockPatchObject(owner, name, counted))

    def _setup_services(self):
        self.flags(
            api_paste_config=os.path.join(sys.prefix, "etc/nova/api-paste.ini"), group="wsgi"
        )
        self.flags(service_down_time=10**6, allow_resize_to_same_host=True)
        self.flags(instances=-1, cores=-1, ram=-1, server_group_members=-1, group="quota")
        CONF.clear_override("build_failure_weight_multiplier", "filter_scheduler")
        self.configure(render.controller(topology.Topology(machines.ALL)))
        self.flags(alias=[*CONF.pci.alias, *map(json.dumps, ALIASES)], group="pci")
        super()._setup_services()

    def _setup_scheduler_service(self):
        return self.start_service("scheduler")

    def configure(self, text, skip=()):
        """Apply nova.conf text, as oslo.config reads it."""
        path = os.path.join(self.useFixture(fixtures.TempDir()).path, "nova.conf")
        with open(path, "w") as stream:
            stream.write(text)
        sections = {}
        cfg.ConfigParser(path, sections).parse()
        for group, options in sections.items():
            nova.conf.devices.register_dynamic_opts(CONF)
            for name, values in options.items():
                many = isinstance(CONF._get_opt_info(name, group)["opt"], cfg.MultiOpt)
                if name not in skip:
                    self.flags(**{name: values if many else values[-1]}, group=group)

    def restart_scheduler(self, **flags):
        self.scheduler.stop()
        self.flags(group="filter_scheduler", **flags)
        self.scheduler = self.start_service("scheduler")

    def add_host(
        self, kind=machines.HGX, *, pinned=True, clique=None, nics=0, missing=(), edit=None, **more
    ):
        """``edit`` changes each GPU's device_spec; ``more`` goes to Nova's start_compute."""
        name = f"host{len(self.kinds)}"
        self.kinds[name] = kind
        if pinned:
            self.pinned.add(name)
        here = dataclasses.replace(kind, hosts=(name,), cliques={name: clique} if clique else {})
        self.configure(render.compute(topology.Topology((here,)), name), skip=["alias"])
        specs = [json.loads(line) for line in CONF.pci.device_spec] if kind.gpus else []
        for index, spec in enumerate(specs if edit else ()):
            edit(index, spec)
        self._specs[name] = [json.dumps(spec) for spec in (*specs, NIC)]

        devices = fakelibvirt.HostPCIDevicesInfo(num_pci=0, num_pfs=0, num_vfs=0)
        for gpu in kind.gpus:
            if gpu.index not in missing:
                self._plug(devices, int(gpu.address[5:7], 16), gpu.numa_node, **vars(gpu))
        for number in range(nics):
            self._plug(devices, NIC_BUS + number, 2 * number // nics, **NIC)
        more.setdefault("host_info", self.host_info())
        more.setdefault("libvirt_version", max(fakelibvirt.FAKE_LIBVIRT_VERSION, 9_000_000))
        more.setdefault("qemu_version", max(fakelibvirt.FAKE_QEMU_VERSION, 7_002_000))
        self._with_devices(name, lambda: self.start_compute(name, pci_info=devices, **more))
        return name

    @staticmethod
    def host_info(**more):
        shape = {"cpu_nodes": 2, "cpu_cores": 3, "cpu_threads": 2, "kB_mem": 64 << 20}
        return fakelibvirt.HostInfo(**shape, **more)

    @staticmethod
    def _plug(devices, bus, numa, vendor_id, product_id, device_type="type-PCI", **_):
        kind = device_type[len("type-") :]
        ratio = 0 if kind == "PF" else None
        devices.add_device(
            kind, bus, 0, 0, bus, numa, vf_ratio=ratio, vend_id=vendor_id, prod_id=product_id
        )

    def _with_devices(self, name, start):
        # One CONF serves every service here. A compute reads its devices once, at start.
        self.flags(device_spec=self._specs[name], group="pci")
        start()
        self.flags(device_spec=[], group="pci")

    def restart_host(self, name):
        with mock.patch("nova.virt.libvirt.driver.LibvirtDriver.delete_instance_files"):
            self._with_devices(name, lambda: self.restart_compute_service(name))

    def add_aggregate(self, name, hosts, zone=None):
        body = {"name": name, "availability_zone": zone}
        aggregate = self.api.post_aggregate({"aggregate": body})
        for host in hosts:
            self.api.add_host_to_aggregate(aggregate["id"], host)
        return aggregate

    def set_down(self, name, down):
        (service,) = self.api.get_services(binary="nova-compute", host=name)
        self.api.put_service(service["id"], {"forced_down": down})

    def add_traits(self, name, *added):
        """Put these traits on a host's root provider, and make the custom ones first."""
        for trait in added:
            if trait.startswith("CUSTOM_"):
                self._create_trait(trait)
        root = self.compute_rp_uuids[name]
        self._replace_traits(root, [*self._get_provider_traits(root), *added])

    def drop_traits(self, name, *prefixes):
        """Take the traits that start with any of these off a host's root provider."""
        root = self.compute_rp_uuids[name]
        kept = [each for each in self._get_provider_traits(root) if not each.startswith(prefixes)]
        self._replace_traits(root, kept)

    def _replace_traits(self, provider, names):
        """Nova's helper does not fail when Placement rejects the write."""
        reply = self._set_provider_traits(provider, names)
        self.assertLess(reply.status, 300, reply.content)

    def cell_of(self, name):
        return context.target_cell(self.ctxt, self.host_mappings[name].cell_mapping)

    def run_periodic_update(self, name):
        with self.cell_of(name) as in_cell:
            self.computes[name].manager.update_available_resource(in_cell)

    def pci_records(self, name):
        with self.cell_of(name) as in_cell:
            node = objects.ComputeNode.get_by_nodename(in_cell, name)
            return objects.PciDeviceList.get_by_compute_node(in_cell, node.id)

    def providers(self, name):
        """A host's device providers: UUID by PCI address."""
        found = self.placement.get(
            f"/resource_providers?in_tree={self.compute_rp_uuids[name]}", version="1.14"
        ).body["resource_providers"]
        return {p["name"].split("_")[1].lower(): p["uuid"] for p in found if "_" in p["name"]}
