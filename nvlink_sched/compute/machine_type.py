"""Give a server q35, which the mirrored layout needs, so that its image works there as on pc."""

from __future__ import annotations

from nvlink_sched.compute import protocols

Q35 = "q35"
GOT_Q35 = "nvlink_q35"
"""A key of a server's system metadata: we chose q35, so it keeps q35 under any later flavor."""

_VIRTIO_CDROM = {"hw_cdrom_bus": "scsi", "hw_scsi_model": "virtio-scsi"}


def choose(instance: protocols.Instance, image: protocols.ImageMeta, default: object) -> object:
    """Choose the image's machine type, or else the server's recorded type, or else q35.

    A server that was resized from another flavor keeps its machine type, because a change would
    rename its network interfaces. ``default`` is Nova's choice.
    """
    if image.properties.get("hw_machine_type"):
        return default
    recorded = instance.image_meta.properties
    if recorded.get("hw_machine_type"):
        return recorded.get("hw_machine_type")
    is_i440fx = default == "pc" or str(default).startswith("pc-i440fx")
    # q35 has no IDE bus.
    if not is_i440fx or "ide" in (recorded.get("hw_disk_bus"), recorded.get("hw_cdrom_bus")):
        return default
    instance.system_metadata[GOT_Q35] = "true"
    return Q35


def keep_cdroms_readable(instance: protocols.Instance, image: protocols.ImageMeta) -> None:
    """Put the CD-ROM drives of a server that got q35 from us on virtio, as its disks are.

    Nova would choose SATA, for which cloud kernels such as Debian's have no driver, so the guest
    would not find its config drive. The server's record takes the choice to its snapshots.
    """
    wanted = image.properties
    recorded_bus = instance.image_meta.properties.get("hw_cdrom_bus")
    if (
        any(map(wanted.get, ("hw_machine_type", *_VIRTIO_CDROM)))
        or recorded_bus not in (None, "scsi")
        # These guests may have no driver for virtio-scsi.
        or wanted.get("hw_disk_bus") not in (None, "virtio")
        or wanted.get("os_type") == "windows"
        or ("disk_format" in image and image.disk_format == "iso")
    ):
        return
    for name, value in _VIRTIO_CDROM.items():
        setattr(wanted, name, value)
        if not recorded_bus:
            instance.system_metadata[f"image_{name}"] = value
