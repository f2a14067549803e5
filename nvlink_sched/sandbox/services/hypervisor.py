"""Put Nova's libvirt driver on a simulated host. The driver itself writes each guest's XML."""

from __future__ import annotations

import contextlib
import io
import os
import types
from typing import Any
from unittest import mock

import os_vif
from nova import exception
from nova.compute import task_states
from nova.pci import utils as pci_utils
from nova.tests.fixtures import libvirt as fake
from nova.virt.libvirt import driver, host, imagebackend
from nova.virt.libvirt import utils as libvirt_utils
from nova.virt.libvirt.volume import remotefs
from oslo_concurrency import processutils

from nvlink_sched.sandbox import fmpm_host
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import libvirt
from nvlink_sched.topology import file as topology_file

DISK = bytes(1024)
"""What every image holds. Guests have no disks and run nothing."""
DISK_GIB = 8000


def simulate(layout: SandboxFiles, name: str) -> None:
    kind = topology_file.load(layout.topology).kind_of(name)
    hooked = layout.load().fabric_hook
    hook = fmpm_host.hook(layout.root, kind, name) if kind and hooked else lambda *_: None
    connection = libvirt.Connection(layout, name, kind, hook)
    (layout.host(name) / "instances").mkdir(exist_ok=True)

    # os-vif loads its plugins once. That must be in nova-compute, after it has read nova.conf.
    with mock.patch("os_vif.initialize"):
        fake.LibvirtFixture().setUp()
    fake.openAuth = lambda *_: connection
    replace(host.Host, _has_cgroupsv1_cpu_controller=True, _has_cgroupsv2_cpu_controller=True)
    replace(host.Host, _get_avail_memory_kb=libvirt.MEMORY_GIB << 20)
    replace(os_vif, plug=None, unplug=None)
    replace(pci_utils, is_physical_function=False)

    space = {"total": DISK_GIB, "free": DISK_GIB, "used": 0}
    replace(
        driver.LibvirtDriver,
        _get_local_gb_info=space,
        _get_instance_disk_info_from_config=[],
        _create_configdrive=None,
        _is_path_shared_with=False,
        get_host_uptime=" 00:00:00 up 0 min,  0 users,  load average: 0.00, 0.00, 0.00",
    )
    replace(remotefs.RemoteFilesystem, create_dir=None, remove_dir=None)
    replace(imagebackend.Flat, resolve_driver_format="raw")
    driver.LibvirtDriver.disk_cachemode = "none"
    driver.LibvirtDriver._create_image = _create_image
    driver.LibvirtDriver.snapshot = _snapshot
    driver.LibvirtDriver.get_console_output = lambda _, context, instance: _console(
        layout, name, instance.uuid
    )
    processutils.execute = _refuse_to_execute  # type: ignore[assignment]


def replace(owner: type | types.ModuleType, **results: object) -> None:
    """Make functions that would ask the real machine return these results."""
    for name, result in results.items():
        getattr(owner, name)  # Fails where Nova has renamed it.
        setattr(owner, name, lambda *_, _result=result, **__: _result)


def _create_image(self: Any, context: Any, instance: Any, *_: Any, **__: Any) -> tuple[bool, bool]:
    os.makedirs(libvirt_utils.get_instance_path(instance), exist_ok=True)
    return True, True


def _snapshot(self: Any, context: Any, instance: Any, image_id: str, set_task_state: Any) -> None:
    set_task_state(task_state=task_states.IMAGE_PENDING_UPLOAD)
    set_task_state(
        task_state=task_states.IMAGE_UPLOADING, expected_state=task_states.IMAGE_PENDING_UPLOAD
    )
    fields = {"disk_format": "raw", "container_format": "bare"}
    self._image_api.update(context, image_id, fields, io.BytesIO(DISK))


def _console(layout: SandboxFiles, host: str, server: str) -> bytes:
    for path in (layout.console(host, server), layout.console(host)):
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
    return b""


def _refuse_to_execute(*command: str, **_: object) -> None:
    """Keep ssh, qemu-img and the like away from the real machine."""
    raise exception.InternalError(f"A simulated host cannot run {command[0]}.")
