"""Audit entries and tallies on their way into the database, so that no request waits for a second write."""

import time
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import sqlalchemy as sa

from ..models.health import Objective
from ..telemetry.spool import Entry, Spool
from . import tallies
from .database import Database
from .schema import audit, backlogs


class Backlog(Spool):
    def __init__(self, path: Path, database: Database, node: str) -> None:
        super().__init__(path)
        self._database, self._node = database, node

    async def open(self) -> None:
        """The last daemon may have died between a delivery and forgetting it."""
        query = sa.select(backlogs.c.delivered).where(backlogs.c.node == self._node)
        self.skip_to(await self._database.run(lambda connection: connection.scalar(query)) or 0)

    def audit(self, entry: Entry) -> None:
        self.add({"at": time.time(), "audit": entry})

    def tally(self, objective: Objective, good: float, bad: float, at: float | None = None) -> None:
        self.add({"at": at or time.time(), "tally": [objective, good, bad]})

    def judge(self, objective: Objective, met: bool) -> None:
        self.tally(objective, met, not met)

    async def _hand_on(self, entries: list[Entry]) -> None:
        await self._database.run(self._write, entries)

    def _write(self, connection: sa.Connection, entries: list[Entry]) -> None:
        counts, rows = defaultdict[tuple[str, int], tallies.Tally](lambda: (0, 0)), []
        for entry in entries:
            if "audit" in entry:
                rows.append(entry["audit"] | {"occurred_at": datetime.fromtimestamp(entry["at"], UTC)})
            else:
                objective, good, bad = entry["tally"]
                before = counts[key := (objective, int(entry["at"]) // tallies.PERIOD * tallies.PERIOD)]
                counts[key] = before[0] + good, before[1] + bad
        if rows:
            connection.execute(audit.insert(), rows)
        tallies.add(connection, self._node, counts)
        connection.execute(backlogs.delete().where(backlogs.c.node == self._node))
        connection.execute(backlogs.insert(), {"node": self._node, "delivered": entries[-1]["stamp"]})
