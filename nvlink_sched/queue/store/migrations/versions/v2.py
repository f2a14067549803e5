"""Jobs are tidied up after they stop and can be resumed; projects get booking allowances."""

from __future__ import annotations

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_KEYSTONE_ID = sa.String(64)
_MYSQL: dict[str, Any] = {"mysql_engine": "InnoDB", "mysql_charset": "utf8mb4"}

_jobs = sa.table(
    "jobs", *map(sa.column, ("id", "phase", "progress", "trust_id")), sa.column("is_open")
)


def upgrade() -> None:
    op.add_column(
        "jobs", sa.Column("is_open", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.create_index("ix_jobs_is_open", "jobs", ["is_open"])
    op.add_column("jobs", sa.Column("resume_trust_id", _KEYSTONE_ID))
    # Version 1 looked at a job for as long as the job had a trust.
    op.execute(sa.update(_jobs).where(_jobs.c.trust_id.is_not(None)).values(is_open=True))
    _begin_cleanups()

    op.create_table(
        "job_totals",
        sa.Column("project_id", _KEYSTONE_ID, primary_key=True),
        sa.Column("gpus", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("started", sa.Integer, nullable=False),
        sa.Column("waited_s", sa.Double, nullable=False),
        sa.Column("preemptions", sa.Integer, nullable=False),
        **_MYSQL,
    )
    op.execute(
        "INSERT INTO job_totals (project_id, gpus, started, waited_s, preemptions) "
        "SELECT project_id, gpus, COUNT(id), SUM(started_at - submitted_at), SUM(preemptions) "
        "FROM jobs WHERE started_at IS NOT NULL GROUP BY project_id, gpus"
    )
    op.create_table(
        "booking_allowances",
        sa.Column("project_id", _KEYSTONE_ID, primary_key=True),
        sa.Column("model", sa.String(128), primary_key=True),
        sa.Column("gpus", sa.Integer, nullable=False),
        **_MYSQL,
    )


def _begin_cleanups() -> None:
    """A job that was giving its GPUs back gets the record that each such server now has."""
    connection = op.get_bind()
    query = sa.select(_jobs.c.id, _jobs.c.progress).where(
        _jobs.c.phase.in_(("stopping", "undoing"))
    )
    for job_id, text in connection.execute(query).all():
        progress = json.loads(text)
        attempt = progress.get("attempt")
        if attempt:
            progress["stopping_since"] = max(attempt["began"], attempt["sent_at"])
            progress["lost_tags"] += [attempt["tag"]] if attempt["tag"] else []
        cleanup = {"since": progress["stopping_since"]}
        progress["cleanups"] = dict.fromkeys(progress["servers"], cleanup)
        changed = sa.update(_jobs).where(_jobs.c.id == job_id)
        connection.execute(changed.values(progress=json.dumps(progress)))
