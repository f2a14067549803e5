"""What all the OpenStack services of a sandbox need: isolation, SQLite and a web server."""

from __future__ import annotations

import contextlib
import importlib
import pathlib
import re
import socket
import sqlite3
from typing import Any

import sqlalchemy
import webob
from cheroot import wsgi
from oslo_config import cfg
from oslo_db import exception as db_exceptions
from oslo_db.sqlalchemy import enginefacade
from oslo_utils import netutils

from nvlink_sched.sandbox.layout import SandboxFiles
from nvlink_sched.sandbox.real import namespaces

ROOT = "/proc/self/cwd"
"""The sandbox's directory, by a path that survives oslo.config's ``$``, paste's ``%`` and URLs."""

# These are slow to import and every service uses them, so the supervisor imports them once.
_SHARED = (
    "alembic.command",
    "jsonschema",
    "keystonemiddleware.auth_token",
    "oslo_db.sqlalchemy.utils",
    "oslo_log.log",
    "oslo_middleware",
    "oslo_policy.policy",
    "sqlalchemy.dialects.mysql",
    "sqlalchemy.dialects.sqlite",
)


class _GuestsServer(wsgi.Server):
    """Listens in the network of real guests. Its threads stay here, and reach the other APIs."""

    def bind(self, family: int, type: int, proto: int = 0) -> Any:
        with namespaces.in_network(SandboxFiles().guest_network):
            return super().bind(family, type, proto)


def serve(
    layout: SandboxFiles,
    name: str,
    application: Any,
    threads: int = 32,
    for_guests_at: tuple[str, int] | None = None,
) -> None:
    """Serve on the service's loopback port, or at an address in the network of real guests."""
    server = (_GuestsServer if for_guests_at else wsgi.Server)(
        for_guests_at or ("127.0.0.1", layout.load().ports[name]),
        _failing_on_request(application, layout.failing_requests(name)),
        numthreads=threads,
        server_name="localhost",
        request_queue_size=512,
    )
    # Closing an idle connection races with the client's next request, and Nova does not retry.
    server.keep_alive_conn_limit = 0
    server.timeout = 300
    server.prepare()
    layout.ready(name).touch()
    server.serve()


def _failing_on_request(application: Any, rule: pathlib.Path) -> Any:
    def answer(environ: dict[str, Any], start_response: Any) -> Any:
        with contextlib.suppress(FileNotFoundError):
            status, _, pattern = rule.read_text().strip().partition(" ")
            request = webob.Request(environ)
            if pattern and re.match(pattern, f"{request.method} {request.path_qs}"):
                request.make_body_seekable()
                failure = webob.Response("The sandbox was told to fail this.", status=int(status))
                return failure(environ, start_response)
        return application(environ, start_response)

    return answer


def create_databases(layout: SandboxFiles, *names: str) -> None:
    if layout.load().production:
        return
    for name in names:
        with contextlib.closing(sqlite3.connect(f"db/{name}.sqlite")) as database:
            # Lets processes read while another writes.
            database.execute("PRAGMA journal_mode = WAL")


def _isolate() -> None:
    """Keep out a real cloud's /etc/nova, and ask neither DNS nor the routing table."""
    cfg._get_config_dirs = lambda *_, **__: []
    netutils.get_my_ipv4 = lambda: "127.0.0.1"
    socket.getfqdn = lambda name="": name or "localhost"


def _queue_sqlite_writers() -> None:
    """Take the write lock at the start of a writing transaction.

    SQLite waits for the lock only at the start. If the lock is busy after a read, it fails at once.
    """
    factory: Any = enginefacade._TransactionFactory
    create_session = factory._create_session

    def create_marked_session(self: Any, mode: Any, bind: Any = None) -> Any:
        session = create_session(self, mode, bind)
        session.info["writes"] = mode is enginefacade._WRITER
        return session

    def lock(session: Any, transaction: Any, connection: Any) -> None:
        writes = session.info.get("writes") and not transaction.nested
        if writes and connection.dialect.name == "sqlite":
            connection.exec_driver_sql("COMMIT")
            connection.exec_driver_sql("BEGIN IMMEDIATE")

    factory._create_session = create_marked_session
    sqlalchemy.event.listen(sqlalchemy.orm.Session, "after_begin", lock)


def _refuse_during_an_outage(connection: Any) -> None:
    database = pathlib.Path(connection.engine.url.database or "").stem
    if SandboxFiles().outage(database).exists():
        raise db_exceptions.DBConnectionError(f"The database {database} is down.")


sqlalchemy.event.listen(sqlalchemy.Engine, "engine_connect", _refuse_during_an_outage)
_isolate()
_queue_sqlite_writers()
for _module in _SHARED:
    importlib.import_module(_module)
