---
features:
  - |
    ``job resume`` goes on with a job's shelved servers. ``job cancel`` takes several jobs, and with
    ``--delete-servers`` tidies up after jobs that are over. ``share set``, ``share list`` and
    ``queue purge`` are new, and so are a job's fields ``cleanup`` and ``kept_servers``.
upgrade:
  - |
    Upgrade every nova-scheduler and nova-api before the queue: an older plugin does not see the new
    holds of reservations. Then stop every copy of the queue, back up its database, and run
    ``nvlink-queue --sync-db``. Load the new alert rules and dashboard.
  - |
    Members can no longer book GPUs by default. Give each project that should an allowance, with
    ``nvlink-sched share set PROJECT --booking-allowance h100=16``. To let every member book up to
    their quota, set the policy rule ``reservation:unlimited`` to ``role:member``. Bookings that
    exist stay. From its start to its end, a booking's idle GPUs are now in the ledger.
  - |
    A job is ``ended``, ``failed``, ``cancelled`` or ``preempted`` as soon as its guests are off. A
    program that needs its servers shelved or deleted must also wait until ``cleanup`` is null, as
    ``job cancel --wait`` does.
  - |
    A job ends when all its servers have been powered off for two minutes. It fails when one of them
    has been deleted, in ERROR or on a dead host for ten, and ``nvlink_notice`` then says ``failed``.
    To give up one server and keep the others running, shelve or stop it instead of deleting it.
  - |
    A job on a flavor with an ephemeral disk needs ``--discard-ephemeral`` or ``--delete-servers``.
    One that waits without either fails in its turn. One that runs is stopped at its limit and left
    on its host, where ``queue show`` lists it.
  - |
    Holds that keep most GPUs of a model idle are lifted after
    ``open_hold_seconds``. While other jobs wait, ``job extend`` at most doubles a running job's
    limit, or adds an hour.
fixes:
  - |
    The queue no longer deletes a locked server, or one that ran in a start that failed or was
    cancelled. A quota of 0 is no longer read as no limit. A resize that is not confirmed, and a
    server whose shelve has failed, are billed for the GPUs that they hold.
  - |
    Horizon's GPU pages use the user's time zone, act on a row that has moved to another page,
    preselect no image, and keep ``{$`` in a form that is shown again.
