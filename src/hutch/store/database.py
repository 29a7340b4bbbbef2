"""The connection to the database, and the thread that alone uses it."""

import asyncio
import sqlite3
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Concatenate

import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from alembic.util import CommandError

from ..models.errors import HostError, UnavailableError


class Database:
    def __init__(self, path: Path) -> None:
        path.touch(mode=0o600)
        self._engine = sa.create_engine(sa.URL.create("sqlite", database=str(path)))
        sa.event.listen(self._engine, "connect", _configure_sqlite)
        self._thread = ThreadPoolExecutor(1, "store")
        try:
            self._connection = self._engine.connect()
            with self._connection.begin():
                # Python's driver would commit each CREATE alone, and a crash could leave half a schema.
                self._connection.exec_driver_sql("BEGIN")
                migrate(self._connection)
        except CommandError as error:
            raise HostError(f"{path} was written by a newer Hutch ({error}). Upgrade Hutch.") from error
        except sa.exc.DatabaseError as error:
            raise HostError(f"Cannot open {path}: {error.orig}") from error

    async def run[**P, R](
        self, query: Callable[Concatenate[sa.Connection, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> R:
        """Runs `query` in a transaction, which is on disk when this returns."""

        def transact() -> R:
            with self._connection.begin():
                return query(self._connection, *args, **kwargs)

        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, transact)
        except sa.exc.OperationalError as error:
            raise UnavailableError(f"The database cannot be used: {error.orig}") from error

    def close(self) -> None:
        self._thread.shutdown()
        self._connection.close()
        self._engine.dispose()


def migrate(connection: sa.Connection) -> None:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "hutch.store:migrations")
    command.upgrade(config, "head")


def _configure_sqlite(connection: sqlite3.Connection, _: object) -> None:
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")
