upgrade:
  - |
    The unmodified ``nova-compute`` now loads the compute part when nova.conf has
    ``[nvlink] compute_plugin = true``, which ``config render`` prints for GPU hosts. Once it is
    set, you can remove the symlink or unit override that runs ``nvlink-nova-compute``. That
    program still works.
  - |
    A server whose flavor has ``nvlink:guest_layout=mirror`` gets the q35 machine type unless its
    image names another, and sees its devices under their NUMA nodes and PCIe switches. Upgrade the
    GPU hosts before you publish such flavors. An existing server keeps its machine type, even after
    a resize to such a flavor; docs/passthrough.md says how to change it.
  - |
    A new server gets its GPUs' companion functions, such as a card's audio, without asking for
    them. Existing servers keep the devices that they have. A server with the mirrored layout
    cannot be suspended if it has companions or boots with UEFI.
