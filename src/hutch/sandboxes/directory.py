"""Finds sandboxes. Those that are not destroyed are all in memory, so a command never waits for the database."""

import re
from collections.abc import Iterator, Mapping

from ..models.errors import ConflictError, NotFoundError
from ..models.records import Event, SandboxInfo
from ..store import sandboxes as stored
from ..store.database import Database
from .sandbox import Sandbox

# A shorter one could too easily be a mistyped name, such as `db`.
ID_PREFIX = re.compile(r"[0-9a-f]{4,16}")


class Directory:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._by_id: dict[str, Sandbox] = {}
        self._by_name: dict[tuple[str, str | None], Sandbox] = {}
        self._by_key: dict[tuple[str, str | None], Sandbox] = {}

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(list(self._by_id.values()))

    def add(self, sandbox: Sandbox) -> None:
        info = sandbox.info
        self._by_id[info.id] = sandbox
        if info.name:
            self._by_name[info.project, info.name] = sandbox
        if sandbox.record.idempotency_key:
            self._by_key[info.project, sandbox.record.idempotency_key] = sandbox

    def remove(self, sandbox: Sandbox) -> None:
        info = sandbox.info
        del self._by_id[info.id]
        self._by_name.pop((info.project, info.name), None)
        self._by_key.pop((info.project, sandbox.record.idempotency_key), None)

    def holds(self, sandbox: Sandbox) -> bool:
        return self._by_id.get(sandbox.info.id) is sandbox

    def get(self, id: str) -> Sandbox | None:
        return self._by_id.get(id)

    def named(self, project: str, name: str | None) -> Sandbox | None:
        return self._by_name.get((project, name))

    def keyed(self, project: str, key: str | None) -> Sandbox | None:
        return self._by_key.get((project, key))

    async def find(self, project: str, reference: str) -> Sandbox:
        """By id, name or unique id prefix. A destroyed sandbox is found only if no other fits."""
        sandbox = self._by_id.get(reference) or self.named(project, reference)
        if sandbox and sandbox.info.project == project:
            return sandbox
        prefix = reference if ID_PREFIX.fullmatch(reference) else None
        records = await self._database.run(stored.matching, project, reference, prefix)
        matches = [self._by_id.get(record.info.id) or Sandbox(record) for record in records]
        if prefix and not any(record.info.name == reference for record in records):
            matches = [s for s in self if s.info.project == project and s.info.id.startswith(prefix)] or matches
        if len(matches) > 1:
            raise ConflictError(f"More than one sandbox id starts with {reference!r}; give more of it.")
        if not matches:
            raise NotFoundError(f"There is no sandbox {reference!r:.80}.")
        return matches[0]

    async def page(
        self, project: str, tags: Mapping[str, str], destroyed: bool, cursor: int | None, limit: int
    ) -> tuple[list[SandboxInfo], int | None]:
        """Newest first. The first page also has those that are starting, whatever their records say."""
        page, following = await self._database.run(stored.page, project, tags, destroyed, cursor, limit)
        starting = {s.info.id: s.info for s in self if s.info.state == "starting" and s.info.project == project}
        shown = [i for i in reversed(starting.values()) if cursor is None and tags.items() <= i.tags.items()]
        return shown + [info for info in page if info.id not in starting], following

    async def history(
        self,
        project: str,
        reference: str | None,
        cursor: int | None,
        limit: int,
        type: str | None = None,
        newest_first: bool = False,
    ) -> list[Event]:
        id = (await self.find(project, reference)).info.id if reference else None
        return await self._database.run(stored.history, project, id, cursor, limit, type, newest_first)
