"""Pausing a sandbox, which leaves it nothing but a snapshot of its own, and resuming it."""

import asyncio
import os
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial

from ..models.errors import HostError, HutchError
from ..models.records import PauseCause
from ..store import snapshots as stored
from .background import Background
from .buckets import Pending
from .capacity import Capacity
from .directory import Directory
from .ledger import Changes, Ledger, from_now
from .lifecycle import Lifecycle
from .origins import Origins
from .sandbox import Sandbox
from .snapshots.capture import Capture
from .snapshots.catalog import Catalog

_REASONS: dict[PauseCause, str] = {
    "request": "on request",
    "idle": "it was idle",
    "ttl": "its time to live ended",
    "shutdown": "the daemon was shut down",
    "pressure": "the host was about to run out of memory or storage",
}
# Nobody asked for these, so nobody should have to undo them.
_WAKES = ("idle", "shutdown")


class Pauses:
    def __init__(
        self,
        ledger: Ledger,
        lifecycle: Lifecycle,
        directory: Directory,
        snapshots: Catalog,
        capture: Capture,
        origins: Origins,
        capacity: Capacity,
        background: Background,
    ) -> None:
        self._ledger, self._lifecycle, self._directory = ledger, lifecycle, directory
        self._snapshots, self._capture, self._origins = snapshots, capture, origins
        self._capacity, self._background = capacity, background

    async def pause(
        self, sandbox: Sandbox, cause: PauseCause, due: Callable[[], bool] = lambda: True, indefinitely: bool = False
    ) -> None:
        """Unless it is no longer `due` when its turn comes. Pausing again is harmless.

        One that is paused `indefinitely` does not expire meanwhile.
        """
        await self._background.finish(self._pause(sandbox, cause, due, indefinitely or cause == "ttl"))

    async def resume(self, sandbox: Sandbox, ttl: float | None = None) -> None:
        """Resuming again is harmless."""
        await self._background.finish(self._resume(sandbox, ttl, asked=True))

    async def wake(self, sandbox: Sandbox) -> None:
        """For a request that has met a paused sandbox."""
        await self._background.finish(self._resume(sandbox, None, asked=False))

    def park(self, sandbox: Sandbox) -> None:
        sandbox.channel.park(partial(self.wake, sandbox))

    async def pause_all(self) -> None:
        """For a shutdown. If one cannot be paused, this raises and all carry on."""
        turns = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))

        async def pause(sandbox: Sandbox) -> str | None:
            async with turns:
                try:
                    await self.pause(sandbox, "shutdown", lambda: sandbox.machine is not None)
                except (HutchError, OSError) as error:
                    return f"{sandbox.label}: {error}" if sandbox.machine and not sandbox.ending else None
            return None

        self._lifecycle.closing = True
        if failures := [failure for failure in await asyncio.gather(*map(pause, self._directory)) if failure]:
            self._lifecycle.closing = False
            self.resume_interrupted()
            advice = "Destroy them, or leave all running with `hutch shutdown --keep-running`."
            raise HostError(
                "\n".join([f"The daemon stays up, as it cannot pause every sandbox. {advice}", *failures[:10]])
            )

    def resume_interrupted(self) -> None:
        """Those that a shutdown paused with processes in them. The rest can wait for their next request."""

        async def resume(sandbox: Sandbox) -> None:
            try:
                await self.wake(sandbox)
            except HutchError as error:
                self._ledger.note(sandbox, "resume_failed", str(error)[:1000])

        for sandbox in self._directory:
            if sandbox.info.paused_by == "shutdown":
                guest = self._snapshots[str(sandbox.record.paused_in)].contents.guest
                if guest and guest.busy:
                    self._background.start(resume(sandbox))

    async def _pause(self, sandbox: Sandbox, cause: PauseCause, due: Callable[[], bool], indefinitely: bool) -> None:
        changes: Changes = {"state": "paused", "paused_by": cause} | ({"expires_at": None} if indefinitely else {})
        event = "paused", _REASONS[cause]
        async with sandbox.changing:
            if not due():
                return
            if sandbox.info.state == "paused":
                if cause not in _WAKES and cause != sandbox.info.paused_by and sandbox.info.paused_by != "ttl":
                    await self._ledger.record(sandbox, changes, event)
                    self._ledger.on_change(sandbox)
                return
            async with self._capture.memory(sandbox, "pause", leaving=True) as snapshot:
                machine = sandbox.machine
                assert machine
                await self._capture.seal(snapshot)
                machine.mark_disposable(True)
                try:
                    changes |= {"paused_in": snapshot.info.id, "unflushed": snapshot.contents.unflushed}
                    if snapshot.contents.unflushed:
                        kept = Pending.of(snapshot.contents.unflushed)
                        event = "paused", f"{event[1]}; its bucket gets these when it is resumed: {kept}"
                    await self._ledger.record(sandbox, changes, event, partial(stored.insert, record=snapshot.record))
                except HutchError:
                    machine.mark_disposable(False)
                    raise
                self._snapshots.add(snapshot)
                machine.kill()
                sandbox.machine = sandbox.ending = None
            self.park(sandbox)
            self._ledger.on_change(sandbox)
            self._capacity.release()
            await machine.destroy()

    async def _resume(self, sandbox: Sandbox, ttl: float | None, asked: bool) -> None:
        async with sandbox.changing:
            info = sandbox.info
            changes: Changes = {"ttl": ttl, "expires_at": from_now(ttl)} if ttl else restarted_ttl(sandbox)
            if sandbox.machine:
                if ttl:
                    await self._ledger.record(sandbox, changes, None)
                    self._ledger.on_change(sandbox)
                return
            if info.state != "paused" or not (asked or info.paused_by in _WAKES):
                raise sandbox.not_running()
            snapshot = self._snapshots[str(sandbox.record.paused_in)]
            event = (
                "resumed",
                "on request" if asked else "to carry on" if info.paused_by == "shutdown" else "by a request",
            )
            origin = self._origins.of_snapshot(snapshot)
            await self._lifecycle.move(sandbox, origin, changes, event, resumed=sandbox.channel.suspended_ports)
            assert sandbox.machine
            await sandbox.channel.resume(sandbox.machine.port)
            self._ledger.on_change(sandbox)
        self._background.start(self._snapshots.delete([snapshot]), must_finish=True)


def restarted_ttl(sandbox: Sandbox) -> Changes:
    """A time to live that ended in a pause, or that the pause stopped, starts again with the sandbox."""
    info = sandbox.info
    ran_out = info.on_expiry == "pause" and info.expires_at and info.expires_at <= datetime.now(UTC)
    ended = info.paused_by and (ran_out or not info.expires_at)
    return {"expires_at": from_now(info.ttl)} if ended else {}
