---
security:
  - |
    A member could reach another project's dedicated hosts with a ``trait:`` property of an image or
    a volume. The scheduler now refuses such a server. It also enforces ``flavor publish --dedicate``
    and ``--isolate`` where ``enable_isolated_aggregate_filtering`` is off. Servers that are there
    already stay: the plan of ``flavor publish`` counts them, and a migration takes them elsewhere.
  - |
    On a Nova that passes a member's scheduler hint ``_nova_check_type`` on, as Nova 29 does, a create
    could pass for a rebuild and skip Placement, holds and isolation. The plugin now ignores that hint.
upgrade:
  - |
    If a second project used dedicated hosts through an image's trait, give it a private flavor
    with that trait instead.
  - |
    Render ``--format slices`` again on each host with slices. The new script recovers when
    ``sriov-manage`` fails at boot.
  - |
    ``config render`` now refuses two different aliases of one name, any other alias or
    ``device_spec`` that Nova would reject, and more slices than a GPU's memory holds. The error
    gives the line to correct.
  - |
    Earlier releases wrote a vGPU type that runs on MIG, such as ``DC-1-12Q``, as the time-sliced
    profile ``12q``. Slice such GPUs again, here with ``topology slice --into 1g.24gb+gfx/12q``.
    Upgrade every service before you use such a profile, ``-me`` or ``+me.all``.
  - |
    Earlier releases gave a file that they replaced to the user who ran the command. Check the owner
    and group of files that you rendered as root. They are now kept.
