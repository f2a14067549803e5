"""Options that the nova-api middleware reads."""

from __future__ import annotations

from oslo_config import cfg

OPTS: list[cfg.Opt] = [
    cfg.BoolOpt(
        "refuse_early",
        default=True,
        help="Answer a server create that cannot fit with HTTP 409, instead of leaving a server "
        "in ERROR. Turn it off where something frees GPUs in response to a failed create. The "
        "middleware serves availability either way.",
    ),
    cfg.FloatOpt(
        "placement_timeout",
        default=20.0,
        min=0.1,
        help="Seconds that the middleware waits for an answer from Placement. After that a "
        "create goes on to the scheduler, and availability is answered with HTTP 503.",
    ),
]
