"""Forking: many sandboxes from one snapshot, which for a sandbox lasts only until they have all started."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from ..models.errors import HutchError, InvalidError
from ..models.fields import MAX_TAGS
from ..models.records import SandboxInfo
from ..models.requests import Fork
from ..store import sandboxes as stored
from ..store import snapshots as stored_snapshots
from ..store.database import Database
from .background import Background
from .ledger import Ledger, check_replay, fingerprint
from .lifecycle import Lifecycle
from .origin import Origin, as_written, check_fit, refuse_second_writer
from .origins import Origins
from .sandbox import Sandbox
from .snapshots.capture import Capture
from .snapshots.catalog import Catalog
from .snapshots.snapshot import Snapshot


class Forks:
    def __init__(
        self,
        database: Database,
        ledger: Ledger,
        lifecycle: Lifecycle,
        snapshots: Catalog,
        capture: Capture,
        origins: Origins,
        background: Background,
    ) -> None:
        self._database, self._ledger, self._lifecycle = database, ledger, lifecycle
        self._snapshots, self._capture, self._origins, self._background = snapshots, capture, origins, background
        self._under_way: dict[tuple[str, str], asyncio.Task[list[SandboxInfo]]] = {}

    async def fork(
        self, source: Sandbox | Snapshot, request: Fork, key: str | None, annotations: Mapping[str, object] = {}
    ) -> list[SandboxInfo]:
        """All of them or none. A retry with the same `key` makes no others."""
        ticket = source.info.project, key or secrets.token_hex(16)
        while earlier := self._under_way.get(ticket):
            await asyncio.wait([earlier])
        self._under_way[ticket] = task = self._background.start(
            self._fork(source, request, ticket[1], annotations), must_finish=True
        )
        task.add_done_callback(lambda _: self._under_way.pop(ticket))
        return await asyncio.shield(task)

    async def _fork(
        self, source: Sandbox | Snapshot, request: Fork, key: str, annotations: Mapping[str, object]
    ) -> list[SandboxInfo]:
        project, mark = source.info.project, fingerprint(request, source.info.id)
        # No header can hold a line break, so these are no create's keys.
        keys = [f"{key}\n{number}" for number in range(request.count)]
        earlier = await self._database.run(stored.with_keys, project, keys)
        for record in earlier:
            check_replay(record.fingerprint, mark)
        if len(earlier) == request.count:
            return [record.info for record in earlier]
        for record in earlier:  # A crash cut that attempt short, and all must be of one moment.
            await self._lifecycle.take_back(record)
        admission = self._lifecycle.admission  # Each fork is checked again, but by then the source has been saved.
        admission.pressure.check(with_memory=False)
        admission.projects.check(project, {"sandboxes": request.count})
        self._lifecycle.access.check_secrets(project, request.secrets or [], request.env)
        env, forked_from = request.env, source.info.id if isinstance(source, Sandbox) else None
        async with contextlib.AsyncExitStack() as drafts:
            if isinstance(source, Snapshot):
                origin = self._origins.of_snapshot(self._snapshots.find(project, source.info.id))
                origin = self._lifecycle.attachments.attach(project, origin, {})
                if request.count > 1:
                    refuse_second_writer(as_written(origin).values(), "A second fork")
                drafts.enter_context(self._snapshots.pinning(source.info.id))
                await drafts.enter_async_context(origin.opened())
            else:
                refuse_second_writer(source.info.volumes.values(), "A fork")
                request, env = _inheriting(request, source.info), (source.record.env or {}) | env
                origin = await drafts.enter_async_context(self._moment(source, request))
            infos = [replace(self._lifecycle.describe(project, origin, request), forked_from=forked_from) for _ in keys]
            records = [
                stored.SandboxRecord(info, "", key, mark, annotations=dict(annotations))
                for info, key in zip(infos, keys, strict=True)
            ]
            await self._start_all(records, origin, env)
        return infos

    async def _start_all(self, records: list[stored.SandboxRecord], origin: Origin, env: dict[str, str]) -> None:
        starts = (self._lifecycle.start(record, origin, env, tentative=True) for record in records)
        outcomes = await asyncio.gather(*starts, return_exceptions=True)
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, BaseException)), None):
            await asyncio.gather(*map(self._lifecycle.take_back, records))
            raise failure
        for fork in outcomes:
            if isinstance(fork, Sandbox) and fork.machine:
                fork.machine.mark_used()

    @contextlib.asynccontextmanager
    async def _moment(self, source: Sandbox, request: Fork) -> AsyncIterator[Origin]:
        """If the block succeeds, it stays in the lineage, as a snapshot that has been deleted."""
        async with contextlib.AsyncExitStack() as drafts:
            async with source.changing:
                snapshot = await drafts.enter_async_context(self._capture.memory(source, "fork"))
                origin, info = self._origins.of_snapshot(snapshot), snapshot.info
                memory, disk = request.memory or source.info.memory, request.disk or source.info.disk
                check_fit(origin, info.runtime, memory, disk, request.cpus)
                drafts.enter_context(self._snapshots.pinning(info.id, info.parent))
                moment = stored_snapshots.SnapshotRecord(replace(info, size=0, deleted_at=datetime.now(UTC)), None)
                async with self._snapshots.writing:
                    await self._ledger.record(
                        source, {"head": info.id}, None, partial(stored_snapshots.insert, record=moment)
                    )
                    self._snapshots.add(Snapshot(moment))
            try:
                yield origin
            except HutchError as error:
                failure = error
                async with source.changing:
                    if source.info.head == info.id:
                        await self._ledger.record(source, {"head": info.parent}, None)
            else:
                self._ledger.note(source, "forked", f"into {request.count}")
                return
        await self._snapshots.delete([])
        raise failure


def _inheriting(request: Fork, source: SandboxInfo) -> Fork:
    if len(tags := source.tags | request.tags) > MAX_TAGS:
        raise InvalidError(f"tags: with those of the source, there are more than {MAX_TAGS}")
    inherited = {name: getattr(request, name) or getattr(source, name) for name in ("ttl", "on_expiry", "idle_pause")}
    return request.model_copy(update=inherited | {"tags": tags})
