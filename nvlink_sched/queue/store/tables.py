"""The tables. A change to one needs a migration."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

METADATA = sa.MetaData()

_ID, _KEYSTONE_ID, _NAME, _WORD = sa.String(36), sa.String(64), sa.String(255), sa.String(16)
_JSON = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql", "mariadb")
_MYSQL: dict[str, Any] = {"mysql_engine": "InnoDB", "mysql_charset": "utf8mb4"}


def _required(name: str, kind: Any, **more: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **more)


queue = sa.Table(
    "queue",
    METADATA,
    _required("id", _ID, primary_key=True),
    sa.Column("decider", _NAME),
    _required("lease_until", sa.Double),
    sa.Column("bulletin", _JSON),
    sa.Column("ledger_since", sa.Double),
    sa.Column("ledger_until", sa.Double),
    sa.Column("decayed_usage", _JSON),
    **_MYSQL,
)
"""One row. Every write locks it first, so that writers take turns."""

jobs = sa.Table(
    "jobs",
    METADATA,
    _required("id", _ID, primary_key=True),
    _required("name", _NAME),
    _required("project_id", _KEYSTONE_ID, index=True),
    _required("user_id", _KEYSTONE_ID),
    sa.Column("trust_id", _KEYSTONE_ID, index=True),
    _required("submitted_at", sa.Double, index=True),
    _required("gpus", sa.Integer),
    _required("terms", _JSON),
    _required("progress", _JSON),
    _required("phase", _WORD, index=True),
    sa.Column("started_at", sa.Double),
    _required("preemptions", sa.Integer),
    _required("wants_cancel", sa.Boolean),
    _required("wants_deletion", sa.Boolean),
    sa.Column("wants_limit_s", sa.Double),
    sa.Column("create_body", _JSON),
    _required("is_open", sa.Boolean, index=True, server_default=sa.false()),
    sa.Column("resume_trust_id", _KEYSTONE_ID),
    _required("is_held", sa.Boolean, server_default=sa.false()),
    sa.Column("given_priority", _WORD),
    sa.Column("array_id", _ID, index=True),
    sa.Column("array_name", _NAME),
    **_MYSQL,
)

job_logs = sa.Table(
    "job_logs",
    METADATA,
    _required("job_id", _ID, primary_key=True),
    _required("rank_number", sa.Integer, primary_key=True, autoincrement=False),
    _required("run", sa.Integer),
    _required("run_bytes", sa.BigInteger),
    _required("length", sa.BigInteger),
    _required("tail", sa.LargeBinary().with_variant(mysql.MEDIUMBLOB(), "mysql", "mariadb")),
    **_MYSQL,
)
"""The end of each rank's log, which has had ``length`` bytes, and how far its last run has come."""

job_totals = sa.Table(
    "job_totals",
    METADATA,
    _required("project_id", _KEYSTONE_ID, primary_key=True),
    _required("gpus", sa.Integer, primary_key=True, autoincrement=False),
    _required("started", sa.Integer),
    _required("waited_s", sa.Double),
    _required("preemptions", sa.Integer),
    **_MYSQL,
)
"""The counters of the metrics, by project and size of job. A purge leaves them as they are."""

shares = sa.Table(
    "shares",
    METADATA,
    _required("project_id", _KEYSTONE_ID, primary_key=True),
    _required("grants", _JSON),
    **_MYSQL,
)

reservations = sa.Table(
    "reservations",
    METADATA,
    _required("id", _ID, primary_key=True),
    _required("name", _NAME),
    _required("project_id", _KEYSTONE_ID, index=True),
    _required("user_id", _KEYSTONE_ID),
    _required("submitted_at", sa.Double),
    _required("starts_at", sa.Double),
    _required("ends_at", sa.Double),
    _required("ask", _JSON),
    _required("phase", _WORD, index=True),
    _required("devices", _JSON),
    _required("is_used", sa.Boolean),
    _required("message", sa.Text),
    _required("wants_cancel", sa.Boolean),
    **_MYSQL,
)

ledger = sa.Table(
    "ledger",
    METADATA,
    _required("id", sa.Integer, primary_key=True),
    _required("server_id", _ID, index=True),
    _required("server_name", _NAME),
    _required("project_id", _KEYSTONE_ID, index=True),
    _required("user_id", _KEYSTONE_ID),
    _required("model", _NAME),
    _required("gpus", sa.Integer),
    _required("began", sa.Double),
    sa.Column("ended", sa.Double, index=True),
    **_MYSQL,
)
"""A row for each stretch of time in which a server or a reservation had GPUs of one model."""

activity = sa.Table(
    "activity",
    METADATA,
    _required("server_id", _ID, primary_key=True),
    _required("model", sa.String(100), primary_key=True),
    _required("hour", sa.Integer, primary_key=True, autoincrement=False),
    _required("job_id", _ID, primary_key=True, index=True),
    _required("project_id", _KEYSTONE_ID, index=True),
    _required("user_id", _KEYSTONE_ID),
    _required("began", sa.Double),
    _required("ended", sa.Double, index=True),
    *(_required(state, sa.Double) for state in ("active", "idle", "stopped", "unknown")),
    **_MYSQL,
)
"""A server's GPU-seconds in each state, within one hour. No bill reads this table."""

server_reports = sa.Table(
    "server_reports",
    METADATA,
    _required("server_id", _ID, primary_key=True),
    _required("report", _JSON),
    **_MYSQL,
)
"""The latest that is known of each server that has GPUs now."""

gpu_errors = sa.Table(
    "gpu_errors",
    METADATA,
    _required("server_id", _ID, primary_key=True),
    _required("host_id", _ID, primary_key=True),
    _required("at", sa.Double),
    _required("report", _JSON),
    **_MYSQL,
)
"""Uncorrected errors that guests have reported. They outlast the server."""
