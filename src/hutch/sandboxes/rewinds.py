"""Restoring a sandbox, in place, to a snapshot in its history."""

import contextlib
from functools import partial

from ..models.errors import ConflictError, DamagedError, HostError, HostFullError, RewoundError, UnflushedError
from ..models.requests import Restore
from ..store import snapshots as stored
from . import buckets
from .background import Background
from .buckets import Pending
from .ledger import Changes, Ledger, check_replay, fingerprint
from .lifecycle import Lifecycle
from .origin import as_written, check_fit
from .origins import Origins
from .pauses import restarted_ttl
from .sandbox import Sandbox
from .snapshots.capture import Capture
from .snapshots.catalog import Catalog
from .snapshots.snapshot import Snapshot


class Rewinds:
    def __init__(
        self,
        kept: int,
        ledger: Ledger,
        lifecycle: Lifecycle,
        snapshots: Catalog,
        capture: Capture,
        origins: Origins,
        background: Background,
    ) -> None:
        self._kept, self._ledger, self._lifecycle = kept, ledger, lifecycle
        self._snapshots, self._capture, self._origins, self._background = snapshots, capture, origins, background

    async def restore(self, sandbox: Sandbox, request: Restore, key: str | None) -> None:
        """Of a running, paused or failed sandbox. A retry with the same `key` does nothing."""
        await self._background.finish(self._restore(sandbox, request, key))

    async def _restore(self, sandbox: Sandbox, request: Restore, key: str | None) -> None:
        info = sandbox.info
        async with sandbox.changing:
            last_key, _, last_request = (sandbox.record.restore_key or "").partition("\n")
            if key and key == last_key:
                return check_replay(last_request, fingerprint(request))
            if info.state in ("starting", "destroyed"):
                raise sandbox.not_running()
            target = self._snapshots.find(info.project, request.snapshot)
            if target.info.id not in self._snapshots.history_of(info):
                advice = "Create a sandbox from it instead."
                raise ConflictError(f"Snapshot {target.label} is not in the history of {sandbox.label}. {advice}")
            paused_in = [self._snapshots[id] for id in [sandbox.record.paused_in] if id]
            with self._lifecycle.admission.reviving(sandbox.record), self._snapshots.pinning(target.info.id, info.head):
                await self._rewind(sandbox, target, request.discard, key and f"{key}\n{fingerprint(request)}")
        automatic = [s for s in self._snapshots if s.info.sandbox == info.id and s.info.taken_by == "restore"]
        return await self._snapshots.delete([*automatic[: -self._kept], *paused_in])

    async def _rewind(self, sandbox: Sandbox, target: Snapshot, discard: bool, key: str | None) -> None:
        info, origin = sandbox.info, self._origins.of_snapshot(target)
        check_fit(origin, info.runtime, info.memory, info.disk, None)
        if origin.guest and as_written(origin) != info.volumes:
            raise ConflictError(f"Snapshot {target.label} had other volumes. Create a sandbox from it instead.")
        origin = self._lifecycle.attachments.attach(info.project, origin, info.volumes)
        changes: Changes = {"head": target.info.id, "generation": info.generation + 1, "restore_key": key}
        changes |= {"reason": None, "ended_at": None, "console": None, **restarted_ttl(sandbox)}
        # Mounts are part of a guest's state. Rules and secrets are not: the past must not undo a restriction.
        changes |= target.contents.reach.model_dump(include={"mounts", "mount_keys"})
        async with origin.opened(), contextlib.AsyncExitStack() as drafts:
            left = await (self._let_go if discard else self._save_what_is_left)(sandbox, drafts)
            message = f"to {target.label}" + (f"; the state before is {left.info.id}" if left else "")
            record = partial(stored.insert, record=left.record) if left else None
            old = await self._lifecycle.move(sandbox, origin, changes, ("restored", message), record)
            if left:
                self._snapshots.add(left)
            assert sandbox.machine
            undone = f"Sandbox {sandbox.label} was restored to {target.label} while this request was under way."
            sandbox.channel.interrupt(partial(RewoundError, undone))
            await sandbox.channel.resume(sandbox.machine.port)
            self._ledger.on_change(sandbox)
        if old:
            await old.destroy()

    async def _let_go(self, sandbox: Sandbox, drafts: contextlib.AsyncExitStack) -> None:
        pending = Pending.of(sandbox.info.unflushed)
        if (machine := sandbox.machine) and machine.alive:
            pending = await buckets.flush(machine, sandbox.info)
            if sandbox.info.volumes:  # It must not write to them beside its successor.
                drafts.enter_context(machine.stopped())
        if pending.count:
            self._ledger.note(sandbox, "writes_lost", f"a restore discards what the bucket never got: {pending}")

    async def _save_what_is_left(self, sandbox: Sandbox, drafts: contextlib.AsyncExitStack) -> Snapshot | None:
        if sandbox.info.state == "failed" or (sandbox.machine and not sandbox.machine.alive):
            return None
        try:
            left = await drafts.enter_async_context(self._capture.memory(sandbox, "restore", leaving=True))
            if unflushed := left.contents.unflushed:
                advice = "Let it run until they are closed and sent, or discard its state and lose them."
                raise UnflushedError(f"Its bucket does not have these yet: {Pending.of(unflushed)}. {advice}")
            await self._capture.seal(left)
        except DamagedError:  # What it was paused in is lost already, and a restore is the way out.
            return None
        except (HostError, HostFullError) as error:
            raise type(error)(f"{error} To restore it without saving it first, ask to discard its state.") from error
        return left
