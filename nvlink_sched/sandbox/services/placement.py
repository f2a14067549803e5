"""Placement, on its default settings."""

from __future__ import annotations

import os

from placement import wsgi

from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import common


def serve(layout: SandboxFiles) -> None:
    common.create_databases(layout, "placement")
    os.environ["OS_PLACEMENT_CONFIG_DIR"] = f"{common.ROOT}/etc"
    common.serve(layout, "placement", wsgi.init_application())
