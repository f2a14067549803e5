"""The queue's policy rules. Operators override them in /etc/nvlink-queue/policy.yaml."""

from __future__ import annotations

from oslo_policy import policy

_ADMIN = "role:admin"
_MEMBER = f"{_ADMIN} or (role:member and project_id:%(project_id)s)"
_READER = f"{_ADMIN} or (role:reader and project_id:%(project_id)s)"

_RULES = (
    ("job:create", _MEMBER, "Submit a job.", "POST /v1/jobs"),
    ("job:priority:low", _MEMBER, "Use the class low.", "POST /v1/jobs"),
    ("job:priority:normal", _MEMBER, "Use the class normal.", "POST /v1/jobs"),
    ("job:priority:high", _ADMIN, "Use the class high.", "POST /v1/jobs"),
    ("job:show", _READER, "See a project's jobs.", "GET /v1/jobs"),
    ("job:logs", _MEMBER, "Read a job's output.", "GET /v1/jobs/{id}/logs"),
    ("job:cancel", _MEMBER, "Cancel a job.", "POST /v1/jobs/{id}/cancel"),
    ("job:resume", _MEMBER, "Resume a job that is over.", "POST /v1/jobs/{id}/resume"),
    ("job:extend", _MEMBER, "Raise a job's time limit.", "POST /v1/jobs/{id}/extend"),
    ("job:change", _ADMIN, "Hold or release a job, or change its class.", "PATCH /v1/jobs/{id}"),
    ("reservation:create", _MEMBER, "Book GPUs within an allowance.", "POST /v1/reservations"),
    ("reservation:unlimited", _ADMIN, "Book GPUs without an allowance.", "POST /v1/reservations"),
    ("reservation:show", _READER, "See a project's reservations.", "GET /v1/reservations"),
    ("reservation:delete", _MEMBER, "Cancel a reservation.", "DELETE /v1/reservations/{id}"),
    ("usage:show", _READER, "See a project's GPU time.", "GET /v1/usage"),
    ("all_projects", _ADMIN, "List jobs, reservations or usage of all projects.", "GET /v1/jobs"),
    ("share:show", _READER, "See a project's share.", "GET /v1/shares"),
    ("share:set", _ADMIN, "Change a project's share.", "PATCH /v1/shares/{id}"),
    ("purge", _ADMIN, "Delete old jobs and reservations.", "POST /v1/purge"),
    ("activity:show", _ADMIN, "See all servers' activity, and GPU errors.", "GET /v1/activity"),
    ("status:show", _ADMIN, "See all waits, and the hosts that are held.", "GET /v1/status"),
)


def list_rules() -> list[policy.RuleDefault]:
    """The rules, for oslopolicy-sample-generator."""
    return [
        policy.DocumentedRuleDefault(
            name,
            check,
            description,
            [{"method": call.split()[0], "path": call.split()[1]}],
            scope_types=["project"],
        )
        for name, check, description, call in _RULES
    ]
