"""The ``nvlink-queue`` program: the API, and the decisions while this copy has the lease."""

from __future__ import annotations

import os
import secrets
import signal
import socket
import sys
import threading
from typing import TYPE_CHECKING, Any, Callable, Sequence

from oslo_config import cfg

from nvlink_sched import exceptions
from nvlink_sched.fleet import collector
from nvlink_sched.queue import conf as options

if TYPE_CHECKING:
    from nvlink_sched.queue.logins import Logins
    from nvlink_sched.queue.store.database import Database
    from nvlink_sched.queue.watcher import Watcher

_FLAGS = [
    cfg.BoolOpt("sync-db", default=False, help="Create or upgrade the database, and exit."),
    cfg.BoolOpt("serve-api", default=True, help="Turn it off where a WSGI server runs the API."),
]


def connect(conf: cfg.ConfigOpts) -> tuple[Database, Logins, Watcher]:
    """Calls no other service, so that the queue can start before them."""
    from oslo_log import log as logging

    from nvlink_sched.queue.logins import Logins
    from nvlink_sched.queue.store.database import Database
    from nvlink_sched.queue.watcher import Watcher

    logging.setup(conf, options.PROJECT)
    database, logins = Database(conf), Logins(conf)
    database.check_version()
    return database, logins, Watcher(logins.own, conf.queue.skip_aggregates)


def serve(conf: cfg.ConfigOpts, has_started: Callable[[], object] = lambda: None) -> None:
    """Run until SIGTERM or Ctrl-C, and then finish the cycle that is under way."""
    from nvlink_sched.queue.engine.context import Context
    from nvlink_sched.queue.engine.loop import Engine

    database, logins, watcher = connect(conf)
    collector.collect_rarely()
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    server = _listen(conf, database, logins, watcher) if conf.serve_api else None
    has_started()
    copy = f"{socket.gethostname()[:200]}:{os.getpid()}:{secrets.token_hex(2)}"
    context = Context(conf.queue, database, logins, copy)
    try:
        Engine(context, options.policy_settings(conf), watcher).run(stop)
    finally:
        if server:
            server.stop()


def _listen(conf: cfg.ConfigOpts, *parts: Any) -> Any:
    from cheroot import wsgi

    from nvlink_sched.queue.api import app

    address = (conf.api.bind_host, conf.api.bind_port)
    server = wsgi.Server(address, app.create(conf, *parts), numthreads=16, request_queue_size=128)
    try:
        server.prepare()
    except OSError as error:
        raise exceptions.Error(f"Cannot listen on {address[0]}:{address[1]}: {error}") from error
    threading.Thread(target=server.serve, daemon=True).start()
    return server


def parse(argv: Sequence[str]) -> cfg.ConfigOpts:
    conf = cfg.ConfigOpts()
    conf.register_cli_opts(_FLAGS)
    return options.load(argv, conf)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        from oslo_db import exception as db_errors
        from sqlalchemy import exc as sql_errors

        from nvlink_sched.queue.api import app  # noqa: F401
        from nvlink_sched.queue.store.database import Database
    except ImportError as error:
        print(f"nvlink-queue needs {error.name}. Install the `queue` extra.", file=sys.stderr)
        return exceptions.Error.exit_code
    try:
        conf = parse(sys.argv[1:] if argv is None else argv)
        if conf.sync_db:
            Database(conf).upgrade()
        else:
            serve(conf)
    except (db_errors.DBError, sql_errors.SQLAlchemyError) as error:
        print(f"Check [database] connection: {str(error).splitlines()[0]}", file=sys.stderr)
    except (exceptions.Error, cfg.Error) as error:
        print(error, file=sys.stderr)
    else:
        return 0
    return exceptions.Error.exit_code
