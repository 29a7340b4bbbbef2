"""Mounting and unmounting buckets, and ending a sandbox without losing what it wrote to them."""

import contextlib
from collections.abc import AsyncIterator, Callable

from ..models.access import MAX_ATTACHED, MountBucket, Unmount, check_apart
from ..models.errors import ConflictError, HutchError, NotFoundError, UnflushedError
from . import buckets
from .access import Access, mount_id
from .background import Background
from .buckets import Pending
from .ledger import Changes, Ledger
from .lifecycle import Lifecycle
from .machine import Machine
from .pauses import Pauses
from .sandbox import Sandbox


class Mounts:
    def __init__(
        self, access: Access, ledger: Ledger, lifecycle: Lifecycle, pauses: Pauses, background: Background
    ) -> None:
        self._access, self._ledger, self._lifecycle = access, ledger, lifecycle
        self._pauses, self._background = pauses, background

    async def mount(self, sandbox: Sandbox, request: MountBucket) -> None:
        """Mounting the same again gives it new keys."""
        await self._background.finish(self._mount(sandbox, request))

    async def unmount(self, sandbox: Sandbox, request: Unmount) -> None:
        await self._background.finish(self._unmount(sandbox, request.path, request.force))

    async def destroy(self, sandbox: Sandbox, force: bool) -> None:
        """Unless it is forced, one whose writes cannot be flushed stays."""
        if not force:
            self._refuse_to_lose(sandbox, await self._flush_for_good(sandbox, whatever_happens=False), "destroy")
        elif sandbox.info.unflushed:
            self._note_loss(sandbox, Pending(stuck=sandbox.info.unflushed))
        await self._lifecycle.destroy(sandbox, "on request, by force" if force else "on request")

    async def expire(self, sandbox: Sandbox, reason: str, due: Callable[[], bool]) -> None:
        """Destroys it if that is still `due`. There is nobody to refuse, so an event says what was lost."""
        if due() and buckets.has_writable(sandbox.info):
            if (pending := await self._flush_for_good(sandbox, whatever_happens=True)).count:
                self._note_loss(sandbox, pending)
            return await self._lifecycle.destroy(sandbox, reason)
        return await self._lifecycle.end(sandbox, "destroyed", reason, due)

    async def _flush_for_good(self, sandbox: Sandbox, whatever_happens: bool) -> Pending:
        if not buckets.has_writable(info := sandbox.info):
            return Pending()
        async with sandbox.changing:  # A pause may be under way.
            unflushed = info.unflushed
        if unflushed:
            try:
                await self._pauses.resume(sandbox)
            except HutchError:
                return Pending(stuck=unflushed, count=len(unflushed))
        if not (machine := sandbox.machine) or not machine.alive:
            return Pending()
        # Commands are killed only once the bucket is known to be taking writes.
        if not whatever_happens and (pending := await buckets.flush(machine, info)).stuck:
            return pending
        return await buckets.flush(machine, info, last=True)

    async def _mount(self, sandbox: Sandbox, request: MountBucket) -> None:
        info, record, path = sandbox.info, sandbox.record, request.path
        bucket, keys = self._access.seal(info.project, request)
        async with self._running(sandbox) as machine:
            if there := info.mounts.get(path):
                if mount_id(path, there) != mount_id(path, bucket):
                    raise ConflictError(f"{there['url']} is mounted at {path} already. Unmount it first.")
            elif len(info.mounts) >= MAX_ATTACHED:
                raise ConflictError(f"Sandbox {sandbox.label} already has {MAX_ATTACHED} mounts.")
            else:
                check_apart([*info.volumes, *info.mounts, path])
            # On record first, so that after a crash the guest has no mount that nothing would flush.
            before: Changes = {"mounts": info.mounts, "mount_keys": record.mount_keys}
            after = {"mounts": info.mounts | {path: bucket}, "mount_keys": record.mount_keys | {path: keys}}
            await self._change(sandbox, machine, after, None)
            try:
                await buckets.mount(machine, path, bucket)
            except HutchError:
                await self._change(sandbox, machine, before, None)
                raise
            self._ledger.note(sandbox, "mounted", f"{bucket['url']} at {path}" + ", read-only" * bucket["read_only"])

    async def _unmount(self, sandbox: Sandbox, path: str, force: bool) -> None:
        info = sandbox.info
        async with self._running(sandbox) as machine:
            if not (bucket := info.mounts.get(path)):
                raise NotFoundError(f"Sandbox {sandbox.label} has no bucket mounted at {path}.")
            pending = await buckets.flush(machine, info, path)
            if not force:
                self._refuse_to_lose(sandbox, pending, "unmount")
            if not await buckets.unmount(machine, path, bucket, force):
                raise UnflushedError(f"{path} is still being written to, so it stays mounted. Try again.")
            if pending.count:
                self._note_loss(sandbox, pending)
            changes = {
                name: {other: value for other, value in by_path.items() if other != path}
                for name, by_path in (("mounts", info.mounts), ("mount_keys", sandbox.record.mount_keys))
            }
            await self._change(sandbox, machine, changes, ("unmounted", f"{bucket['url']} from {path}"))

    @contextlib.asynccontextmanager
    async def _running(self, sandbox: Sandbox) -> AsyncIterator[Machine]:
        await sandbox.channel.reach()
        async with sandbox.changing:
            if not sandbox.machine:
                raise sandbox.not_running()
            yield sandbox.machine

    async def _change(
        self, sandbox: Sandbox, machine: Machine, changes: Changes, event: tuple[str, str] | None
    ) -> None:
        await self._ledger.record(sandbox, changes, event)
        self._access.grant(machine, sandbox.record)
        await self._access.confirm()

    def _refuse_to_lose(self, sandbox: Sandbox, pending: Pending, action: str) -> None:
        if pending.count:
            advice = "Try again when it takes writes" if pending.stuck else "Close them"
            raise UnflushedError(
                f"Sandbox {sandbox.label} has writes that its bucket does not have yet: {pending}. "
                f"{advice}, or {action} by force and lose them."
            )

    def _note_loss(self, sandbox: Sandbox, pending: Pending) -> None:
        self._ledger.note(sandbox, "writes_lost", f"the bucket never got {pending}")
