"""Snapshots that callers ask for."""

import contextlib
import time
from datetime import timedelta

import sqlalchemy as sa

from ...host import config
from ...models.errors import ConflictError, QuotaError
from ...models.records import SnapshotInfo
from ...models.requests import TakeSnapshot
from ...models.units import format_size
from ...store import snapshots as stored
from ..background import Background
from ..ledger import Ledger, check_replay, fingerprint
from ..origin import refuse_second_writer
from ..projects import Projects
from ..sandbox import Sandbox
from .capture import FILES_ALONE, Capture
from .catalog import Catalog
from .snapshot import Snapshot


class Taking:
    def __init__(
        self,
        settings: config.Snapshots,
        catalog: Catalog,
        capture: Capture,
        ledger: Ledger,
        projects: Projects,
        background: Background,
    ) -> None:
        self._settings, self._catalog, self._capture = settings, catalog, capture
        self._ledger, self._projects, self._background = ledger, projects, background
        projects.meters["snapshots"] = lambda project: sum(each.info.size for each in catalog.requested(project))

    async def take(self, sandbox: Sandbox, request: TakeSnapshot, key: str | None) -> tuple[SnapshotInfo, bool]:
        """The snapshot, and whether it is new. A retry with the same `key` makes no other."""
        return await self._background.finish(self._take(sandbox, request, key))

    async def checkpoint(self, sandbox: Sandbox, tags: dict[str, str], gently: bool) -> tuple[SnapshotInfo, float]:
        """One that counts against no quota, and how long the guest stood still for it.

        `gently` raises InFlight rather than cut a request.
        """
        return await self._background.finish(self._checkpoint(sandbox, tags, gently))

    async def _checkpoint(self, sandbox: Sandbox, tags: dict[str, str], gently: bool) -> tuple[SnapshotInfo, float]:
        async with sandbox.snapshotting, contextlib.AsyncExitStack() as drafts:
            async with sandbox.changing:
                began = time.monotonic()
                snapshot = await drafts.enter_async_context(self._capture.memory(sandbox, "checkpoint", gently=gently))
                seconds = time.monotonic() - began
            snapshot.info.parent, snapshot.info.tags = None, tags  # It is no step in the lineage.
            await self._capture.seal(snapshot)
            async with sandbox.changing, self._catalog.writing:
                await self._record(sandbox, snapshot, sandbox.info.head, None)
        return snapshot.info, seconds

    async def _take(self, sandbox: Sandbox, request: TakeSnapshot, key: str | None) -> tuple[SnapshotInfo, bool]:
        project, mark = sandbox.info.project, fingerprint(request, sandbox.info.id)
        async with sandbox.snapshotting, contextlib.AsyncExitStack() as drafts:
            for earlier in self._catalog.requested(project) if key else []:
                if earlier.record.idempotency_key == key:
                    check_replay(earlier.record.fingerprint, mark)
                    return earlier.info, False
            self._admit(project, request, 1)
            if request.files_only:
                refuse_second_writer(sandbox.info.volumes.values(), FILES_ALONE)
            async with sandbox.changing:
                snapshot = await drafts.enter_async_context(self._capture.memory(sandbox, "request"))
                drafts.enter_context(self._catalog.pinning(snapshot.info.parent))
                generation = sandbox.info.generation
            if request.files_only:
                snapshot = await drafts.enter_async_context(self._capture.files(snapshot))
            info = snapshot.info
            self._admit(project, request, info.size)
            await self._capture.seal(snapshot)
            info.name, info.tags = request.name, request.tags
            info.expires_at = info.created_at + timedelta(seconds=request.ttl) if request.ttl else None
            snapshot.record.idempotency_key, snapshot.record.fingerprint = key, mark
            async with sandbox.changing, self._catalog.writing:
                # A restore or a fork may have moved it on meanwhile.
                still_there = (sandbox.info.head, sandbox.info.generation) == (info.parent, generation)
                head = info.id if still_there else sandbox.info.head
                await self._record(sandbox, snapshot, head, self._admit(project, request, info.size))
        await self._catalog.announce()
        return info, True

    async def _record(self, sandbox: Sandbox, snapshot: Snapshot, head: str | None, replaced: Snapshot | None) -> None:
        def write(connection: sa.Connection) -> None:
            if replaced:
                stored.update(connection, replaced.info.id, {"name": None})
            stored.insert(connection, snapshot.record)

        what = "files" if snapshot.info.files_only else "memory and files"
        event = "snapshotted", f"{what} as {snapshot.label}, {format_size(snapshot.info.size)}"
        await self._ledger.record(sandbox, {"head": head}, event, write)
        if replaced:
            replaced.info.name = None
        self._catalog.add(snapshot)

    def _admit(self, project: str, request: TakeSnapshot, size: int) -> Snapshot | None:
        """Raises unless there is room for `size` more. Returns the snapshot that has to give up its name."""
        others, settings = self._catalog.requested(project), self._settings
        advice = "Remove some with `hutch snapshot rm`, or raise `{}` under [snapshots]."
        if len(others) >= settings.max_count:
            raise QuotaError(f"There are already {len(others)} snapshots. {advice.format('max_count')}")
        if (used := sum(other.info.size for other in others)) + size > settings.quota:
            taken = f"Snapshots take {format_size(used)} of their quota of {format_size(settings.quota)}"
            this = f" of {format_size(size)}" if size > 1 else ""
            raise QuotaError(f"{taken}, which leaves no room for another{this}. {advice.format('quota')}")
        self._projects.check(project, {"snapshots": size})
        holder = next((other for other in others if request.name and other.info.name == request.name), None)
        if holder and not request.replace:
            raise ConflictError(f"Snapshot {holder.info.id} has the name {request.name!r}. Remove it, or replace it.")
        return holder
