"""Glance, with images in files."""

from __future__ import annotations

import os

from alembic import command
from glance.common import wsgi_app
from glance.db.sqlalchemy import alembic_migrations
from oslo_config import cfg

from nvlink_sched.sandbox import configs
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import common


def serve(layout: SandboxFiles) -> None:
    common.create_databases(layout, "glance")
    images = f"{common.ROOT}/images"
    os.environ.update(
        OS_GLANCE_CONFIG_DIR=f"{common.ROOT}/etc",
        OS_PASTE_DEPLOY__CONFIG_FILE=str(configs.packaged("glance/glance-api-paste.ini")),
        OS_FILES__FILESYSTEM_STORE_DATADIR=images,
        OS_OS_GLANCE_STAGING_STORE__FILESYSTEM_STORE_DATADIR=f"{images}/staging",
        OS_OS_GLANCE_TASKS_STORE__FILESYSTEM_STORE_DATADIR=f"{images}/tasks",
    )
    cfg.CONF([], project="glance", default_config_files=[f"{common.ROOT}/etc/glance-api.conf"])
    command.upgrade(alembic_migrations.get_alembic_config(), "heads")
    cfg.CONF.clear()
    common.serve(layout, "glance", wsgi_app.init_app())
