"""Projects get weights, guarantees and caps; an operator can hold a job and change its class."""

from __future__ import annotations

import json
from typing import Any

import sqlalchemy as sa
from alembic import op
from sqlalchemy.dialects import mysql

revision = "3"
down_revision = "2"

_MYSQL: dict[str, Any] = {"mysql_engine": "InnoDB", "mysql_charset": "utf8mb4"}


def upgrade() -> None:
    op.add_column(
        "jobs", sa.Column("is_held", sa.Boolean, nullable=False, server_default=sa.false())
    )
    op.add_column("jobs", sa.Column("given_priority", sa.String(16)))

    long_text = sa.Text().with_variant(mysql.MEDIUMTEXT(), "mysql", "mariadb")
    shares = op.create_table(
        "shares",
        sa.Column("project_id", sa.String(64), primary_key=True),
        sa.Column("grants", long_text, nullable=False),
        **_MYSQL,
    )
    allowances: dict[str, dict[str, int]] = {}
    query = sa.text("SELECT project_id, model, gpus FROM booking_allowances")
    for project_id, model, gpus in op.get_bind().execute(query).all():
        allowances.setdefault(project_id, {})[model] = gpus
    for project_id, own in allowances.items():
        grants = json.dumps({"booking_allowance": own})
        op.execute(sa.insert(shares).values(project_id=project_id, grants=grants))
    op.drop_table("booking_allowances")
