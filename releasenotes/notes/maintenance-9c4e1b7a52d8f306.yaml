---
features:
  - |
    ``maintenance create`` plans a maintenance window or a rolling update, and ``host evacuate``
    rebuilds a dead host's servers elsewhere. ``hold list`` lists every cordon, hold and window.
  - |
    ``audit``, ``doctor``, the report, the metrics and Horizon show the same findings, with the
    projects, users and jobs that they hit.
  - |
    The queue acts on a submit, and on GPUs that come free, without waiting for its interval. The
    scheduler reads a large fleet in the background, also where hosts share a disk.
upgrade:
  - |
    Upgrade nova-scheduler and the queue before you make a maintenance window. An older scheduler
    does not steer launches away from its hosts, and an older queue does not carry it out.
  - |
    ``audit`` and ``doctor`` exit 1 on more kinds of finding, such as a host that is down with
    servers. A script that wants only the earlier kinds can select by ``kind`` or ``check`` in the
    output of ``-f json``. Where ``doctor`` reported a set with a vanished GPU as ``group-broken``, it
    reports ``gpu-vanished``.
  - |
    A cordoned GPU that a server still has counts as ``cordoned``, and every GPU of a host that is
    down as ``offline``. They counted as ``used`` in ``capacity --by model``, ``host list`` and the
    metric ``nvlink_sched_gpus``. For allocated GPUs, use ``nvlink_sched_project_gpus``.
    ``host list`` counts no GPU of a down or disabled host as free.
  - |
    Load the alert rules and the Grafana dashboard of ``etc/monitoring`` again, to get the alerts
    ``NVLinkHostDown`` and ``NVLinkMaintenanceOrBookingAtRisk``.
