"""Everything that reaches into Nova's libvirt driver. It is the same in Nova 29 to 34.

The driver writes a guest's XML anew for each start, move and rescue, always in ``_get_guest_xml``,
so the layout and the companion functions are added there. These need a hook too: the machine type,
which no flavor can set; a suspend, for which Nova unplugs a guest's devices and later plugs them
into any free port; a guest's start, which a broken device can fail; the choice of a mediated slice
in an evacuation; and the reading of a guest's address bits, which fails in Nova 29 and 30.
"""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from typing import Callable, Iterable, Mapping, Sequence

import nova.conf
import tenacity
from nova import exception
from nova.compute import pci_placement_translator as translator
from nova.objects import compute_node, instance_pci_requests, pci_device
from nova.pci import whitelist
from nova.virt.libvirt import config as libvirt_config
from nova.virt.libvirt import driver as libvirt_driver
from nova.virt.libvirt import utils as libvirt_utils
from oslo_log import log as logging

from nvlink_sched import aliases
from nvlink_sched.compute import (
    blame,
    companions,
    failures,
    layout,
    machine_type,
    mediated,
    protocols,
)
from nvlink_sched.compute.domain import Domain
from nvlink_sched.compute.hooks import Call, Hook
from nvlink_sched.compute.machine_type import GOT_Q35, Q35
from nvlink_sched.model import slices, specs, traits
from nvlink_sched.nova_common.types import Context

CONF = nova.conf.CONF
LOG = logging.getLogger(__name__)

GETS_COMPANIONS = "nvlink_companions"
"""In the system metadata of a server that was created with its GPUs' companions.

An older server keeps the devices that it has.
"""

_device_specs: weakref.WeakKeyDictionary[protocols.LibvirtDriver, protocols.Whitelist] = (
    weakref.WeakKeyDictionary()
)
"""``[pci] device_spec`` of each driver that we act for."""

_SERVER: contextvars.ContextVar[protocols.Instance | None] = contextvars.ContextVar(
    "server", default=None
)
"""The server whose machine type we decide, while the driver works on it."""


def _mirrors(instance: protocols.Instance) -> bool:
    return specs.wants_mirrored_layout(instance.flavor.extra_specs)


def _spawn(
    call: Call,
    self: protocols.LibvirtDriver,
    instance: protocols.Instance,
    image_meta: protocols.ImageMeta,
) -> object:
    is_new = self in _device_specs and not instance.launched_at
    if is_new and any(_is_gpu(self, device) for device in _aliased_devices(instance)):
        instance.system_metadata[GETS_COMPANIONS] = "true"
    return _booting_an_image(call, self, instance, image_meta)


def _booting_an_image(
    call: Call,
    self: protocols.LibvirtDriver,
    instance: protocols.Instance,
    image_meta: protocols.ImageMeta,
) -> object:
    def boot() -> object:
        is_q35 = _SERVER.get() is not None and libvirt_utils.get_machine_type(image_meta) == Q35
        if is_q35 and GOT_Q35 in instance.system_metadata:
            machine_type.keep_cdroms_readable(instance, image_meta)
        return call()

    return _deciding_machine_type(boot, self, instance)


def _deciding_machine_type(
    call: Call, self: protocols.LibvirtDriver, instance: protocols.Instance
) -> object:
    """Wrap the calls in which Nova reads the machine type from an image, not from its own record.

    Nova would take the host's default there, and overwrite the record with it.
    """
    if self not in _device_specs or not (_mirrors(instance) or GOT_Q35 in instance.system_metadata):
        return call()
    token = _SERVER.set(instance)
    try:
        return call()
    finally:
        _SERVER.reset(token)


def _machine_type(call: Call, image_meta: protocols.ImageMeta) -> object:
    instance, default = _SERVER.get(), call()
    return default if instance is None else machine_type.choose(instance, image_meta, default)


def _guest_xml(
    call: Call,
    self: protocols.LibvirtDriver,
    context: Context,
    instance: protocols.Instance,
) -> str:
    xml: str = call()
    if self not in _device_specs:
        return xml
    mirrors, got_q35 = _mirrors(instance), GOT_Q35 in instance.system_metadata
    if not (mirrors or got_q35 or GETS_COMPANIONS in instance.system_metadata):
        return xml

    domain = Domain(xml)
    devices = _describe(self, context, instance, domain)
    has_companions = any(device.companions for device in devices)
    if not (mirrors or got_q35 or has_companions):
        return xml
    for device in devices:
        domain.add_companions(device.address, device.companions)
    addresses = [each for device in devices for each in (device.address, *device.companions)]

    is_q35 = Q35 in domain.machine_type
    if mirrors and is_q35:
        first_index = domain.add_root_ports(placed_elsewhere=len(addresses))
        domain.apply(layout.mirror(devices, domain.cells, first_index))
    elif mirrors:
        LOG.warning(
            "The flavor asks for the mirrored PCIe layout, which needs the q35 machine type. This "
            "server's is %s, so its devices are on one flat bus.",
            domain.machine_type,
            instance=instance,
        )
    elif got_q35 and is_q35:
        domain.add_root_ports(placed_elsewhere=0)
    if has_companions or (mirrors and is_q35):
        domain.mark(addresses)
    return domain.to_xml()


def _aliased_devices(instance: protocols.Instance) -> Sequence[protocols.PciDevice]:
    return instance.get_pci_devices(source=instance_pci_requests.InstancePCIRequest.FLAVOR_ALIAS)


def _tag(driver: protocols.LibvirtDriver, device: protocols.PciDevice, name: str) -> str:
    spec = _device_specs[driver].get_devspec(device)
    return spec.get_tags().get(name, "") if spec else ""


def _traits(driver: protocols.LibvirtDriver, device: protocols.PciDevice) -> frozenset[str]:
    return frozenset(translator.get_traits(_tag(driver, device, "traits")))


def _is_gpu(driver: protocols.LibvirtDriver, device: protocols.PciDevice) -> bool:
    named = _tag(driver, device, "resource_class")
    resource_class = translator.get_resource_class(named, device.vendor_id, device.product_id)
    return aliases.is_managed([resource_class], _traits(driver, device))


def _describe(
    driver: protocols.LibvirtDriver,
    context: Context,
    instance: protocols.Instance,
    domain: Domain,
) -> list[layout.GuestDevice]:
    """The flavor's devices. A companion is part of its GPU, even if the flavor asks for it."""
    devices = sorted(_aliased_devices(instance), key=lambda device: device.address)
    gpus = [device for device in devices if _is_gpu(driver, device)]
    functions = _functions_of_cards(driver._host, gpus)
    asked_for = {device.address for device in devices}
    taken = {gpu.address for gpu in gpus} | (domain.addresses - asked_for)
    # QEMU cannot give two devices of one IOMMU group to a guest that has an IOMMU of its own.
    may_add = not domain.has_iommu

    found: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu.address not in functions:
            continue  # It has left the bus. libvirt refuses to start the guest, and says so.
        for function in companions.of(functions[gpu.address], functions.values()):
            if function.address in taken:
                continue
            if function.address in asked_for or (
                may_add
                and companions.share_a_group(functions[gpu.address], function)
                and not _is_another_servers(context, instance, gpu, function.address)
            ):
                taken.add(function.address)
                found.setdefault(gpu.address, []).append(function.address)
    in_a_slot = {address for addresses in found.values() for address in addresses}
    return [
        layout.GuestDevice(
            device.address,
            device.numa_node,
            traits.numbered(traits.RAIL, _traits(driver, device)),
            tuple(found.get(device.address, ())),
        )
        for device in devices
        if device.address not in in_a_slot
    ]


def _functions_of_cards(
    host: protocols.LibvirtHost, gpus: Iterable[protocols.PciDevice]
) -> dict[str, companions.Function]:
    # libvirt names the device at 0000:18:00.1 pci_0000_18_00_1.
    prefixes = tuple(f"pci_{companions.card(gpu.address).replace(':', '_')}_" for gpu in gpus)
    names = [name for name in host.list_pci_devices() if name.startswith(prefixes)]
    functions = (companions.parse(host.device_lookup_by_name(name).XMLDesc(0)) for name in names)
    return {function.address: function for function in functions}


def _is_another_servers(
    context: Context, instance: protocols.Instance, gpu: protocols.PciDevice, address: str
) -> bool:
    with contextlib.suppress(exception.PciDeviceNotFound):
        record = pci_device.PciDevice.get_by_dev_addr(context, gpu.compute_node_id, address)
        if record.instance_uuid not in (None, instance.uuid):
            LOG.warning(
                "GPU %s goes to this server without its companion %s, which server %s holds.",
                gpu.address,
                address,
                record.instance_uuid,
                instance=instance,
            )
            return True
    return False


def _create_guest(
    call: Call,
    self: protocols.LibvirtDriver,
    context: Context,
    xml: str,
    instance: protocols.Instance,
) -> object:
    try:
        return call()
    except libvirt_driver.libvirt.libvirtError as error:
        if self in _device_specs:
            try:
                _cordon_the_cause(self, context.elevated(), instance, xml, str(error))
            except Exception:
                LOG.exception("Could not cordon the device that failed.", instance=instance)
        raise


def _cordon_the_cause(
    driver: protocols.LibvirtDriver,
    context: Context,
    instance: protocols.Instance,
    xml: str,
    error: str,
) -> None:
    ours = {
        device.address: device
        for device in _aliased_devices(instance)
        if _is_gpu(driver, device) or traits.rail(_traits(driver, device))
    }
    if blamed := blame.device(error, ours.keys(), xml):
        failed = ours[blamed.address]
        # Placement has no provider for one slice, so its whole GPU goes out of service.
        gpu = slices.gpu_address(_traits(driver, failed))
        blamed = blamed._replace(address=gpu or blamed.address)
        node = compute_node.ComputeNode.get_by_id(context, failed.compute_node_id)
        failures.cordon(driver.virtapi.reportclient, context, node.uuid, blamed)


def _allocate_mdevs(
    call: Call, self: protocols.LibvirtDriver, allocations: protocols.Allocations | None
) -> object:
    if self not in _device_specs or not (allocations and self.provider_tree):
        return call()
    return call(allocations=mediated.on_this_host(self.provider_tree, allocations))


def _report_mediated(
    call: Call, self: protocols.LibvirtDriver, provider_tree: protocols.ProviderTree, nodename: str
) -> object:
    if self in _device_specs:
        mediated.reserve_all(provider_tree, nodename)
    return call()


def _suspend(call: Call, self: protocols.LibvirtDriver, instance: protocols.Instance) -> object:
    """Refuse, while the guest still has all its devices, a suspend that libvirt cannot finish."""
    if self in _device_specs and _mirrors(instance):
        domain = Domain(self._host.get_guest(instance).get_xml_desc())
        if domain.has_fixed_ports or any(each.shares_slot for each in domain.marked.values()):
            raise exception.InstanceFaultRollback(
                exception.Invalid(
                    "This server cannot be suspended, because its GPUs cannot be unplugged: it "
                    "boots with UEFI, or they have companion functions. Stop it instead."
                )
            )
    return call()


def _detach(call: Call, guest: protocols.Guest, pci_devs: Iterable[protocols.PciDevice]) -> object:
    """Unplug the marked devices, and wait until they are gone.

    Behind an expander bus, Linux takes five seconds to let a device go. Nova would not wait.
    """
    marked = Domain(guest.get_xml_desc()).marked
    for device in marked.values():
        guest.detach_device(device, live=True)
    if marked:
        timeout = CONF.libvirt.device_detach_timeout * CONF.libvirt.device_detach_attempts
        waiting = tenacity.Retrying(
            retry=tenacity.retry_if_result(bool),
            wait=tenacity.wait_fixed(1),
            stop=tenacity.stop_after_delay(timeout),
        )
        try:
            waiting(lambda: Domain(guest.get_xml_desc()).marked)
        except tenacity.RetryError as error:
            left = ", ".join(error.last_attempt.result())
            raise exception.PciDeviceDetachFailed(reason="timeout", dev=left) from None
    return call(pci_devs=[device for device in pci_devs if device.address not in marked])


def _attach(call: Call, guest: protocols.Guest, pci_devs: Iterable[protocols.PciDevice]) -> object:
    """Plug the marked devices back where the guest's persistent XML has them."""
    marked = Domain(guest.get_xml_desc(dump_inactive=True)).marked
    present = Domain(guest.get_xml_desc()).addresses
    for address, device in marked.items():
        if address not in present:
            guest.attach_device(device, live=True)
    return call(pci_devs=[device for device in pci_devs if device.address not in marked])


def _read_address_bits(call: Call, self: protocols.AddressBits, xmldoc: Mapping[str, str]) -> None:
    """Nova 29 and 30 write ``<maxphysaddr mode="passthrough"/>``, but cannot read it back.

    Their parser requires a bit count. Every spawn reads the guest's XML, so no such guest would
    start.
    """
    if xmldoc.get("bits") is None:
        self.mode = xmldoc.get("mode")
    else:
        call()


def hooks(acts_for: Callable[[str], bool]) -> list[Hook]:
    """The hooks, for the drivers of those hosts that ``acts_for`` accepts."""

    def init_host(call: Call, self: protocols.LibvirtDriver, host: str) -> object:
        # Nova may start guests before its PCI tracker exists, so the tracker's copy will not do.
        if acts_for(host):
            _device_specs[self] = whitelist.Whitelist(CONF.pci.device_spec)
        return call()

    driver = libvirt_driver.LibvirtDriver
    return [
        Hook(driver, "init_host", init_host),
        Hook(driver, "spawn", _spawn),
        Hook(driver, "rescue", _booting_an_image),
        Hook(driver, "finish_migration", _booting_an_image),
        # These two name a CD-ROM drive after its bus, which depends on the machine type.
        Hook(driver, "default_root_device_name", _deciding_machine_type),
        Hook(driver, "default_device_names_for_instance", _deciding_machine_type),
        Hook(libvirt_utils, "get_machine_type", _machine_type),
        Hook(driver, "_get_guest_xml", _guest_xml),
        Hook(driver, "_create_guest", _create_guest),
        Hook(driver, "_allocate_mdevs", _allocate_mdevs),
        Hook(driver, "_update_provider_tree_for_vgpu", _report_mediated),
        Hook(driver, "suspend", _suspend),
        Hook(driver, "_detach_pci_devices", _detach),
        Hook(driver, "_attach_pci_devices", _attach),
        Hook(libvirt_config.LibvirtConfigCPUMaxPhysAddr, "parse_dom", _read_address_bits),
    ]


CALLS = {
    "nova.objects.instance:Instance.get_pci_devices": "self source",
    "nova.objects.pci_device:PciDevice.get_by_dev_addr": "cls context compute_node_id dev_addr",
    "nova.pci.whitelist:Whitelist.get_devspec": "self pci_dev",
    "nova.virt.hardware:parse_cpu_spec": "spec",
    "nova.virt.libvirt.host:Host.list_pci_devices": "self",
    "nova.virt.libvirt.host:Host.device_lookup_by_name": "self name",
    "nova.virt.libvirt.host:Host.get_guest": "self instance",
    "nova.virt.libvirt.guest:Guest.get_xml_desc": "self dump_inactive",
    "nova.virt.libvirt.guest:Guest.attach_device": "self conf persistent live",
    "nova.virt.libvirt.guest:Guest.detach_device": "self conf persistent live",
    **failures.CALLS,
}
"""What the hooks call, besides the functions that they wrap."""
