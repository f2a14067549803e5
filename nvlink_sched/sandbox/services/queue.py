"""nvlink-queue, as its own program runs it."""

from __future__ import annotations

from nvlink_sched.queue import main
from nvlink_sched.queue.store.database import Database
from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.services import common


def serve(layout: SandboxFiles) -> None:
    common.create_databases(layout, "queue")
    conf = main.parse(["--config-file", f"{common.ROOT}/etc/{layout.queue_conf.name}"])
    Database(conf).upgrade()
    main.serve(conf, layout.ready("nvlink-queue").touch)
