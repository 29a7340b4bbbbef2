"""This node's snapshots, which are all in memory: finding, checking and deleting them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import Any

import sqlalchemy as sa

from ...host.parts import Parts
from ...models.errors import ConflictError, DamagedError, NotFoundError
from ...models.records import SandboxInfo, SnapshotInfo
from ...store import snapshots as stored
from ...store.database import Database
from ..background import Background
from ..directory import ID_PREFIX, Directory
from . import lineage
from .snapshot import Snapshot
from .vault import Vault

_EPOCH, _TICK = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


class Catalog:
    """`changed` is awaited whenever a snapshot has come or gone, or a name has moved."""

    def __init__(
        self, database: Database, vault: Vault, parts: Parts, directory: Directory, background: Background
    ) -> None:
        self.vault = vault
        self.changed: list[Callable[[], Awaitable[None]]] = []
        # Held from checking a name, the quota or the tree until the record that relies on that is written.
        self.writing = asyncio.Lock()
        self._database, self._parts, self._directory, self._background = database, parts, directory, background
        self._all: dict[str, Snapshot] = {}
        self._pins: list[str | None] = []
        self._going: set[str] = set()
        self._latest = _EPOCH

    def __iter__(self) -> Iterator[Snapshot]:
        """Those that are not deleted, oldest first."""
        return iter([snapshot for snapshot in self._all.values() if not snapshot.info.deleted_at])

    def __contains__(self, id: object) -> bool:
        return id in self._all and not self._all[id].info.deleted_at

    def __getitem__(self, id: str) -> Snapshot:
        return self._all[id]

    async def load(self, node: str) -> None:
        for record in await self._database.run(stored.on_node, node):
            self.add(Snapshot(record))
        await self.vault.clear_debris(self)

    def next_moment(self) -> datetime:
        """Never the same twice, or earlier than the last: it orders the tree, and is the cursor of a list."""
        self._latest = max(datetime.now(UTC), self._latest + _TICK)
        return self._latest

    def add(self, snapshot: Snapshot) -> None:
        self._all[snapshot.info.id] = snapshot
        self._latest = max(self._latest, snapshot.info.created_at)

    def find(self, project: str, reference: str, prefix: bool = True) -> Snapshot:
        """By id, name or unique id prefix."""
        exact = self._all.get(reference)
        candidates = [s for s in ([exact] if exact else self) if s.info.project == project and _listed(s.info)]
        matches = [s for s in candidates if reference in (s.info.id, s.info.name) and not s.info.deleted_at]
        if not matches and prefix and ID_PREFIX.fullmatch(reference):
            matches = [s for s in candidates if s.info.id.startswith(reference) and not s.info.deleted_at]
        if len(matches) > 1:
            raise ConflictError(f"More than one snapshot id starts with {reference!r}; give more of it.")
        if not matches or matches[0].info.id in self._going:
            raise NotFoundError(f"There is no snapshot {reference!r:.80}.")
        return matches[0]

    def requested(self, project: str) -> list[Snapshot]:
        """Those that count against the quota."""
        return [s for s in self if s.info.project == project and s.info.taken_by == "request"]

    def history_of(self, sandbox: SandboxInfo) -> set[str]:
        """The snapshots of it, and those that it or they descend from."""
        infos = self._infos()
        own = [id for id, info in infos.items() if info.sandbox == sandbox.id]
        return lineage.ancestry(infos, [*own, sandbox.snapshot, sandbox.head])

    def page(
        self,
        project: str,
        sandbox: SandboxInfo | None,
        tags: Mapping[str, str],
        deleted: bool,
        cursor: int | None,
        limit: int,
    ) -> tuple[list[SnapshotInfo], int | None]:
        """Newest first, and the cursor of the next page."""
        history = self.history_of(sandbox) if sandbox else self._all
        found = [
            info
            for info in sorted(self._infos().values(), key=_position, reverse=True)
            if info.project == project and _listed(info) and info.id in history and (deleted or not info.deleted_at)
            if tags.items() <= info.tags.items() and (cursor is None or _position(info) < cursor)
        ]
        return found[:limit], _position(found[limit - 1]) if len(found) > limit else None

    @contextlib.asynccontextmanager
    async def opened(self, snapshot: Snapshot) -> AsyncIterator[None]:
        """Its files are sound, and stay for the length of the block even if it is deleted."""
        if (snapshot.info.deleted_at or snapshot.info.id in self._going) and not snapshot.users:
            raise NotFoundError(f"Snapshot {snapshot.label} has been deleted.")
        async with self.kept(snapshot):
            snapshot.check = snapshot.check or self._background.start(self._check(snapshot), must_finish=True)
            await asyncio.shield(snapshot.check)
            yield

    @contextlib.asynccontextmanager
    async def kept(self, snapshot: Snapshot) -> AsyncIterator[None]:
        """Afterwards its files go, unless it is in the catalog by then."""
        recipe = snapshot.contents.recipe
        snapshot.users += 1
        try:
            with self._parts.holding(recipe.rootfs, recipe.runtime):
                yield
        finally:
            snapshot.users -= 1
            if not snapshot.users:
                snapshot.check = None
                if snapshot.info.id not in self:
                    await self._background.finish(self.vault.remove(snapshot.info.id))

    @contextlib.contextmanager
    def pinning(self, *ids: str | None) -> Iterator[None]:
        """They keep their places in the tree meanwhile, even if they are deleted."""
        self._pins += ids
        try:
            yield
        finally:
            for id in ids:
                self._pins.remove(id)

    async def delete(self, snapshots: Iterable[Snapshot]) -> None:
        """Also drops from the tree what it no longer needs."""
        await self._background.finish(self._delete(list(snapshots)))

    async def announce(self) -> None:
        await asyncio.gather(*(listener() for listener in self.changed))

    async def _delete(self, snapshots: list[Snapshot]) -> None:
        async with self.writing:
            snapshots = [snapshot for snapshot in snapshots if snapshot.info.id in self]
            gone: dict[str, Any] = {"deleted_at": datetime.now(UTC), "name": None, "size": 0, "expires_at": None}
            after = self._infos() | {s.info.id: replace(s.info, **gone) for s in snapshots}
            pinned = {id for sandbox in self._directory for id in (sandbox.info.snapshot, sandbox.info.head)}
            needless, parents = lineage.prune(after, pinned.union(self._pins))

            def write(connection: sa.Connection) -> None:
                for snapshot in snapshots:
                    stored.update(connection, snapshot.info.id, gone | {"contents": None})
                for id, parent in parents.items():
                    stored.update(connection, id, {"parent": parent})
                stored.erase(connection, needless)

            if not snapshots and not needless:
                return
            for snapshot in snapshots:
                self.vault.unsettle(snapshot.info.id)
            # Nothing may start from them while the tree is rewritten without them.
            self._going = {snapshot.info.id for snapshot in snapshots}
            try:
                await self._database.run(write)
            finally:
                self._going = set()
            for snapshot in snapshots:
                vars(snapshot.info).update(gone)
            for id, parent in parents.items():
                self._all[id].info.parent = parent
            for id in needless:
                del self._all[id]
        removals = [self.vault.remove(snapshot.info.id) for snapshot in snapshots if not snapshot.users]
        await asyncio.gather(self.announce(), *removals)

    async def _check(self, snapshot: Snapshot) -> None:
        recipe = snapshot.contents.recipe
        needed = [recipe.rootfs, recipe.runtime] if snapshot.contents.guest else [recipe.rootfs]
        missing = [f"{self._parts[part]} is missing" for part in needed if not self._parts[part].exists()]
        if damage := "; ".join(missing) or await self.vault.damage(snapshot.info.id, snapshot.contents.checksums):
            info = snapshot.info
            what = f"The saved state of sandbox {info.sandbox}" if not _listed(info) else f"Snapshot {snapshot.label}"
            raise DamagedError(f"{what} is damaged, and cannot be used: {damage}.")

    def _infos(self) -> dict[str, SnapshotInfo]:
        return {id: snapshot.info for id, snapshot in self._all.items()}


def _listed(info: SnapshotInfo) -> bool:
    """What holds a paused sandbox is the sandbox's own affair."""
    return info.taken_by != "pause"


def _position(info: SnapshotInfo) -> int:
    return (info.created_at - _EPOCH) // _TICK
