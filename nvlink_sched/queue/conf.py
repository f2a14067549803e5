"""The options of nvlink-queue.conf."""

from __future__ import annotations

from typing import Any, Sequence

from keystoneauth1 import loading
from oslo_config import cfg, types

from nvlink_sched.queue.policy import fair_share, settings

PROJECT = "nvlink-queue"
LOGIN = "service_auth"
_DAY = 86400
_RULES = settings.PolicySettings()

_API: list[cfg.Opt] = [
    cfg.HostAddressOpt("bind_host", default="127.0.0.1", help="Where the API listens."),
    cfg.PortOpt("bind_port", default=9780, help="The API's port."),
]

_LOGIN: list[cfg.Opt] = [
    cfg.StrOpt("region_name", help="The region whose GPUs this queue hands out."),
    cfg.StrOpt("interface", default="internal", help="Which of the catalog's endpoints to call."),
]


def _seconds(name: str, default: float, meaning: str, least: float = 0) -> cfg.Opt:
    return cfg.FloatOpt(name, default=default, min=least, help=meaning)


def _weight(name: str, default: float, most: float, meaning: str) -> cfg.Opt:
    return cfg.FloatOpt(name, default=default, min=0, max=most, help=meaning)


_QUEUE: list[cfg.Opt] = [
    _seconds(
        "interval_seconds",
        10,
        "The pause between two decisions. A tenant's request, or GPUs coming free, ends it early.",
        0.1,
    ),
    _seconds("lease_seconds", 60, "How long the deciding copy may be silent.", 1),
    _seconds("notice_seconds", 120, "From a server's notice until it is shut down."),
    _seconds(
        "start_seconds", _RULES.start_s, "What plans allow for a job's servers to become active."
    ),
    _seconds("stop_seconds", 120, "What plans allow for servers to be shut down and shelved."),
    _seconds(
        "upload_seconds",
        4 * 3600,
        "How long the upload of a shelved disk may take before the queue begins it again.",
        1,
    ),
    _seconds(
        "power_off_grace_seconds", 120, "A job ends when all its servers have been off this long."
    ),
    _seconds(
        "failure_grace_seconds",
        600,
        "A job fails when one of its servers has been deleted, in ERROR or on a dead host this "
        "long. An evacuation within that time saves it.",
    ),
    _seconds(
        "max_pause_seconds",
        7 * _DAY,
        "A job fails when it has been paused this long, or has not started this long after Nova "
        "refused it.",
        1,
    ),
    _seconds(
        "open_hold_seconds",
        _RULES.open_hold_s,
        "How long holds may keep all GPUs of a model idle. Then they rest for three times as long. "
        "Holds that keep a quarter of the GPUs idle, or less, never rest.",
    ),
    _seconds(
        "overdue_seconds",
        _RULES.overdue_s,
        "A project's oldest job goes first in its class after this long for each project that "
        "waits.",
    ),
    _seconds("min_run_seconds", _RULES.min_run_s, "How long a job runs before any preemption."),
    _seconds(
        "retry_seconds", 60, "The pause after a failed start or cleanup. It doubles, up to an hour."
    ),
    _seconds(
        "lost_seconds",
        180,
        "How long to look for the servers of a create that Nova did not answer, before trying "
        "again. Keep it above the longest time that nova-api can take.",
        1,
    ),
    _seconds(
        "shelve_stopped_after_seconds",
        0,
        "Shelve any GPU server without a job that has been stopped this long, unless it is locked "
        "or has an ephemeral disk. 0 is never.",
    ),
    _seconds(
        "idle_limit_seconds",
        0,
        "Give notice to a job, or to a server without a job, whose GPUs have reported that they "
        "are idle for this long, and then shelve it. 0 is never.",
    ),
    _seconds(
        "claim_seconds",
        600,
        "How long a job with --own-servers keeps its GPUs for servers that have not been created.",
        1,
    ),
    _seconds("activity_seconds", 60, "How often the GPUs' activity is read and recorded.", 1),
    cfg.FloatOpt(
        "console_reads_per_second",
        default=10,
        min=0.1,
        help="The most console logs that the queue asks Nova for, for commands and activity.",
    ),
    _seconds(
        "max_time_limit_seconds",
        0,
        "The longest time limit, which a job without one then gets. 0 allows any, and none.",
    ),
    cfg.IntOpt("max_tries", default=3, min=1, help="Failed starts after which a job fails."),
    cfg.IntOpt(
        "max_jobs_per_project", default=1000, min=1, help="Jobs that have not ended, in a project."
    ),
    cfg.IntOpt("max_servers", default=512, min=1, help="In one job or reservation."),
    cfg.IntOpt(
        "max_reservations_per_project", default=10, min=0, help="Those that have not ended."
    ),
    _seconds("max_reservation_seconds", 7 * _DAY, "The longest reservation."),
    _seconds("max_reservation_lead_seconds", 30 * _DAY, "How far ahead one may start."),
    _seconds(
        "reservation_grace_seconds", 1800, "One with no job by this long after its start expires."
    ),
    cfg.Opt(
        "shares",
        type=types.Dict(types.Float(min=0.001)),
        default={},
        help="Each project's weight, as ID:NUMBER,ID:NUMBER, until `share set` gives it one. A "
        "project that is not listed has 1.",
    ),
    _seconds("half_life_seconds", fair_share.HALF_LIFE_S, "When past usage counts half.", 1),
    _weight("size_weight", _RULES.weights.size, 4, "Urgency grows with GPUs to this power."),
    _weight(
        "brevity_weight",
        _RULES.weights.brevity,
        4,
        "Urgency falls with expected length to this power.",
    ),
    _weight(
        "fair_share_weight",
        _RULES.weights.fair_share,
        100,
        "How sharply a project's urgency falls once it has had its share. 0 turns fair share off.",
    ),
    cfg.ListOpt(
        "skip_aggregates",
        default=["freepool"],
        help="Aggregates whose hosts the queue leaves alone. The default is Blazar's free pool. "
        "Hosts that Blazar has leased out are always left alone.",
    ),
    cfg.ListOpt(
        "trust_roles",
        default=["member"],
        help="The roles that a tenant delegates to the queue, for it to create their servers.",
    ),
]


def list_opts() -> list[tuple[str, list[Any]]]:
    """The options, for oslo-config-generator."""
    login = [*_LOGIN, *loading.get_auth_common_conf_options(), *loading.get_session_conf_options()]
    return [("api", list(_API)), ("queue", list(_QUEUE)), (LOGIN, login)]


def load(argv: Sequence[str], conf: cfg.ConfigOpts | None = None) -> cfg.ConfigOpts:
    """Parse a command line, and the files that it names or /etc/nvlink-queue has."""
    from oslo_db import options as db_options
    from oslo_log import log as logging

    conf = conf or cfg.ConfigOpts()
    for group, options in list_opts():
        conf.register_opts(options, group)
    db_options.set_defaults(conf, connection="sqlite:////var/lib/nvlink-queue/queue.sqlite")
    logging.register_options(conf)
    conf(list(argv), project=PROJECT, prog=PROJECT, validate_default_values=True)
    for group, options in list_opts():
        for option in options:
            conf[group][option.dest]  # A bad value must stop the start, not a later decision.
    return conf


def policy_settings(conf: cfg.ConfigOpts) -> settings.PolicySettings:
    own = conf.queue
    weights = settings.Weights(own.size_weight, own.brevity_weight, own.fair_share_weight)
    return settings.PolicySettings(
        weights=weights,
        start_s=own.start_seconds,
        min_run_s=own.min_run_seconds,
        preemption_s=own.notice_seconds + own.stop_seconds,
        open_hold_s=own.open_hold_seconds,
        overdue_s=own.overdue_seconds,
    )
