---
features:
  - |
    ``sandbox up --real-guests`` boots Debian guests on real libvirt and QEMU, with Neutron and the
    metadata service. It needs root, and the extra ``real-guests``.
fixes:
  - |
    A server that gets the machine type q35 from the compute part has its config drive on
    virtio-scsi. Debian's cloud kernel could not read it on SATA, so cloud-init did not find it, and
    ``verify`` got no report without a metadata service. An existing server keeps its SATA drive
    until it is rebuilt.
