features:
  - |
    The queue predicts a job's length from its user's earlier runs, and orders, places and holds by
    that. It no longer needs time limits to shorten waits. Preemptible jobs may use held and booked
    GPUs, and yield their project's quota. A job waits for quota in its turn.
  - |
    ``share set`` and ``share list`` manage each project's weight and guaranteed GPUs, and caps on
    its users. ``job hold``, ``job release`` and ``job prioritize`` act on a waiting job.
  - |
    ``queue simulate`` reads ``sacct -P``, SWF and other CSV. It replays the queue's own history
    with hosts added or removed, and can draw the waits.
upgrade:
  - |
    Run ``nvlink-queue --sync-db``. Upgrade nova-api and nova-scheduler before you set a guarantee,
    or the owner's direct launches cannot use the guaranteed GPUs.
  - |
    ``size_weight`` is now 2 by default and ``brevity_weight`` is 1.5. The latter applies to a job's
    expected length in place of its time limit. Remove your own values unless you have a reason for
    them.
  - |
    ``estimated_start`` now comes from predictions where there are any, so a job can start later
    than it says. A start is promised only once time limits free the job's GPUs within four hours.
