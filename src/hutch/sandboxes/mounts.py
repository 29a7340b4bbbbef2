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
        """Unless it is forced, one whose writes cannot be flushed stays, and no lease ends it any more."""
        if buckets.has_writable(sandbox.info):
            await self._background.finish(self._note_pending(sandbox) if force else self.flush_or_refuse(sandbox))
        await self._lifecycle.destroy(sandbox, "on request, by force" if force else "on request")

    async def expire(self, sandbox: Sandbox, reason: str, due: Callable[[], bool]) -> None:
        """Destroys it if that is still `due`. There is nobody to refuse, so an event says what was lost."""
        if not due() or not buckets.has_writable(sandbox.info):
            return await self._lifecycle.end(sandbox, "destroyed", reason, due)
        pending = await self._flush(sandbox)
        if not due():
            return None
        sandbox.ending = "destroyed", reason
        if sandbox.machine and (pending.open or not pending.stuck):
            pending = await buckets.flush(sandbox.machine, sandbox.info, last=True)
        self._note_loss(sandbox, pending)
        return await self._lifecycle.destroy(sandbox, reason)

    async def _note_pending(self, sandbox: Sandbox) -> None:
        if sandbox.machine:
            self._note_loss(sandbox, await buckets.flush(sandbox.machine, sandbox.info, wait=False))
        self._note_loss(sandbox, Pending.of(sandbox.info.unflushed))

    async def flush_or_refuse(self, sandbox: Sandbox) -> None:
        info, paused_by = sandbox.info, sandbox.info.paused_by
        with contextlib.suppress(HutchError):  # Its holder has stopped renewing it.
            await self._lifecycle.set_lease(sandbox, None)
        pending = await self._flush(sandbox)
        # Commands are killed, to close their files, only once the buckets are known to answer.
        if (machine := sandbox.machine) and not pending.stuck:
            try:
                for path, bucket in info.mounts.items():
                    if any(file.startswith(f"{path}/") for file in pending.open):
                        await buckets.mount(machine, path, bucket)
                pending = await buckets.flush(machine, info, last=True)
            except HutchError as error:
                pending = Pending.of(pending.open).model_copy(update={"error": str(error)})
        if not pending.count or info.state not in ("running", "paused"):
            return
        with contextlib.suppress(HutchError):
            if paused_by:
                await self._pauses.pause(sandbox, paused_by)
        self._refuse_to_lose(sandbox, pending, "destroy")

    async def _flush(self, sandbox: Sandbox) -> Pending:
        """One that was paused with writes pending is resumed for it."""
        async with sandbox.changing:  # A pause may be under way.
            unflushed = sandbox.info.unflushed
        if unflushed:
            try:
                await self._pauses.resume(sandbox)
            except HutchError:
                return Pending.of(unflushed)
        return await buckets.flush(sandbox.machine, sandbox.info) if sandbox.machine else Pending()

    async def _mount(self, sandbox: Sandbox, request: MountBucket) -> None:
        info, record, path = sandbox.info, sandbox.record, request.path
        bucket, keys = self._access.seal(info.project, request)
        async with self._running(sandbox) as machine:
            if there := info.mounts.get(path):
                if mount_id(path, there) != mount_id(path, bucket):
                    how = f"{'read-only' if there['read_only'] else 'writable'}, from {there['endpoint'] or 'AWS'}"
                    raise ConflictError(f"{path} already has {there['url']}, {how}. Unmount it first.")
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
                + f" The last error was: {pending.error}"
                * bool(pending.error)
            )

    def _note_loss(self, sandbox: Sandbox, pending: Pending) -> None:
        if pending.count:
            self._ledger.note(sandbox, "writes_lost", f"the bucket never got {pending}")
