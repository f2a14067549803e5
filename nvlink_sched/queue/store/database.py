"""Transactions, migrations, and the lease that says which copy decides."""

from __future__ import annotations

import contextlib
import pathlib
import time
from typing import Any, Iterator

import sqlalchemy as sa
from alembic import command, config, migration, script
from oslo_config import cfg
from oslo_db.sqlalchemy import enginefacade

from nvlink_sched import exceptions
from nvlink_sched.queue.store import tables


class NotTheDecider(BaseException):
    """Another copy has the lease. No handler of one job's errors may swallow this."""


class Database:
    def __init__(self, conf: cfg.ConfigOpts) -> None:
        facade: Any = enginefacade.transaction_context()
        facade.configure(**conf.database)
        self._engine: sa.Engine = facade.writer.get_engine()

    def close(self) -> None:
        self._engine.dispose()

    def upgrade(self, version: str = "head") -> None:
        with self._engine.begin() as connection:
            settings = _alembic()
            settings.attributes["connection"] = connection
            command.upgrade(settings, version)

    def check_version(self) -> None:
        with self.reading() as connection:
            found = migration.MigrationContext.configure(connection).get_current_revision()
        wanted = script.ScriptDirectory.from_config(_alembic()).get_current_head()
        if found != wanted:
            raise exceptions.Error(
                f"The database has version {found or 'none'}, and this release needs {wanted}. "
                "Run 'nvlink-queue --sync-db' with the newest release that uses it."
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[sa.Connection]:
        with self._engine.connect() as connection:
            yield connection

    @contextlib.contextmanager
    def writing(self, decider: str | None = None) -> Iterator[sa.Connection]:
        """Writers take turns, so that what a writer reads still holds when it commits.

        :param decider: write only if this copy has the lease. A copy that was stalled, and has been
            replaced meanwhile, can then do no harm.
        """
        with self._engine.begin() as connection:
            connection.execute(sa.update(tables.queue).values(id=tables.queue.c.id))
            if decider and connection.scalar(sa.select(tables.queue.c.decider)) != decider:
                raise NotTheDecider
            yield connection

    def queue_id(self) -> str:
        with self.reading() as connection:
            return str(connection.scalar(sa.select(tables.queue.c.id)))

    def take_lease(self, copy: str, seconds: float) -> bool:
        """Renew this copy's lease, or take one that has run out."""
        row, now = tables.queue.c, time.time()
        chosen = sa.update(tables.queue).where((row.decider == copy) | (row.lease_until < now))
        change = chosen.values(decider=copy, lease_until=now + seconds)
        with self._engine.begin() as connection:
            return bool(connection.execute(change).rowcount)

    def give_up_lease(self, copy: str) -> None:
        with self._engine.begin() as connection:
            own = sa.update(tables.queue).where(tables.queue.c.decider == copy)
            connection.execute(own.values(decider=None, lease_until=0))


def _alembic() -> config.Config:
    settings = config.Config()
    folder = pathlib.Path(__file__).with_name("migrations")
    settings.set_main_option("script_location", str(folder).replace("%", "%%"))
    return settings
