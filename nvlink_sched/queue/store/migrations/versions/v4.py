"""Jobs get sweeps, logs and shared trusts; servers get a record of their GPUs' activity."""

from __future__ import annotations

from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "4"
down_revision = "3"

_ID, _KEYSTONE_ID, _NAME = sa.String(36), sa.String(64), sa.String(255)
_JSON = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql", "mariadb")
_BYTES = sa.LargeBinary().with_variant(mysql.MEDIUMBLOB(), "mysql", "mariadb")


def _create(name: str, key: dict[str, Any], others: dict[str, Any], *indexed: str) -> None:
    columns = [
        sa.Column(column, kind, nullable=False, primary_key=column in key, autoincrement=False)
        for column, kind in {**key, **others}.items()
    ]
    op.create_table(name, *columns, mysql_engine="InnoDB", mysql_charset="utf8mb4")
    for column in indexed:
        op.create_index(f"ix_{name}_{column}", name, [column])


def upgrade() -> None:
    op.drop_index("ix_jobs_trust_id", "jobs")
    op.create_index("ix_jobs_trust_id", "jobs", ["trust_id"])
    op.add_column("jobs", sa.Column("array_id", _ID))
    op.add_column("jobs", sa.Column("array_name", _NAME))
    op.create_index("ix_jobs_array_id", "jobs", ["array_id"])

    _create(
        "job_logs",
        {"job_id": _ID, "rank_number": sa.Integer},
        {"run": sa.Integer, "run_bytes": sa.BigInteger, "length": sa.BigInteger, "tail": _BYTES},
    )
    seconds = dict.fromkeys(("active", "idle", "stopped", "unknown"), sa.Double)
    _create(
        "activity",
        {"server_id": _ID, "model": sa.String(100), "hour": sa.Integer, "job_id": _ID},
        {
            **dict.fromkeys(("project_id", "user_id"), _KEYSTONE_ID),
            **dict.fromkeys(("began", "ended"), sa.Double),
            **seconds,
        },
        *("job_id", "project_id", "ended"),
    )
    _create("server_reports", {"server_id": _ID}, {"report": _JSON})
    _create("gpu_errors", {"server_id": _ID, "host_id": _ID}, {"at": sa.Double, "report": _JSON})
