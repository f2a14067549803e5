---
features:
  - |
    A job can run a command on its servers, and end with it: ``job submit --command``, ``--script``,
    ``--env``, ``--volume`` and ``--restarts``, with ``job logs`` and ``job wait``. ``--array`` and
    ``--after`` make sweeps and chains.
  - |
    After ``job authorize``, application credentials can submit jobs. With ``--own-servers``,
    Terraform and Heat can use queue-only flavors.
  - |
    Guests report their GPUs' activity. ``usage``, ``job show`` and the metrics divide allocated
    hours into active, idle, stopped and unknown, and an idle limit can take GPUs back.
upgrade:
  - |
    The queue's database has version 4. Stop every copy, and run ``nvlink-queue --sync-db``. Upgrade
    the queue before the commands that call it.
  - |
    The queue reads the console log of each running server that has GPUs, at most
    ``[queue] console_reads_per_second`` times a second in all.
  - |
    ``job list`` and ``usage`` have more columns, after those that they had.
