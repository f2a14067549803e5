---
features:
  - |
    The queue's API answers ``GET /healthcheck`` without a login, and every answer has a request id.
upgrade:
  - |
    Internal modules have moved, and their old import paths are gone. A program that imports
    ``nvlink_sched`` must use only the names under "Python interface" in ``docs/reference.md``,
    which are where they were. To learn the state of a snapshot's GPUs, ask ``Host.inventory`` or
    ``Fleet.inventories``. They replace ``Host.gpu_state``, ``Host.pools``, ``Host.holds`` and
    ``Fleet.rooms``.
  - |
    The queue needs oslo.middleware. Upgrade it with ``pip install`` and the ``queue`` extra.
