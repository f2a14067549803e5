---
features:
  - |
    In Horizon, each job has a page with its servers, output and GPU activity, and pages keep
    themselves current. Members queue commands, resume jobs and see planned maintenance.
    Administrators get a timeline, a map coloured by project or activity, and tabs that change
    reservations, shares and maintenance windows. See ``docs/horizon.md``.
  - |
    The queue's API shows a job's activity by the hour at ``GET /v1/jobs/{id}/activity``, and a job
    says when its reservation will stop it before its time limit.
upgrade:
  - |
    Copy the Horizon plugin's ``enabled`` files again, and then run ``collectstatic`` and
    ``compress --force``.
fixes:
  - |
    Horizon's forms offer only the priorities, reservations and flavors that would be accepted. A
    cordon no longer replaces another administrator's reason unseen, and a refusal for quota keeps
    Horizon's own launch dialog open.
