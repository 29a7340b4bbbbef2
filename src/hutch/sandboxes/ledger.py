"""Writes the changes to sandboxes' records, and tells those who act on them."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from ..host.cache import content_key
from ..models.errors import ConflictError
from ..models.fields import Request
from ..store import sandboxes as stored
from ..store.database import Database
from .background import Background
from .sandbox import Sandbox

Changes = dict[str, Any]
Also = Callable[[sa.Connection], None]


class Ledger:
    """`on_change` is for whoever keeps the timers and watches that follow from a sandbox's state."""

    def __init__(self, database: Database, background: Background) -> None:
        self.on_change: Callable[[Sandbox], None] = lambda sandbox: None
        self._database, self._background = database, background

    async def record(
        self, sandbox: Sandbox, changes: Changes, event: tuple[str, str] | None, also: Also | None = None
    ) -> None:
        """With `also` in the same transaction. The caller holds `sandbox.changing`."""

        def write(connection: sa.Connection) -> None:
            stored.update(connection, sandbox.info, changes, event)
            if also:
                also(connection)

        await self._database.run(write)
        for name, value in changes.items():
            setattr(sandbox.info if hasattr(sandbox.info, name) else sandbox.record, name, value)

    def note(self, sandbox: Sandbox, type: str, message: str) -> None:
        self._background.start(self._database.run(stored.add_event, sandbox.info, type, message), must_finish=True)


def fingerprint(request: Request, *context: str) -> str:
    return content_key(repr(vars(request)), *context)


def check_replay(first: str | None, second: str) -> None:
    if first != second:
        raise ConflictError("This Idempotency-Key was already used for a different request.")


def from_now(seconds: float | None) -> datetime | None:
    return datetime.now(UTC) + timedelta(seconds=seconds) if seconds else None
