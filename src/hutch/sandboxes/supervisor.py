"""What happens to sandboxes without anybody asking: deadlines, idleness, memory and death."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from ..host.backoff import attempts
from ..models.errors import HutchError, UnavailableError
from ..models.units import format_size
from .background import Background
from .idleness import until_idle
from .ledger import Ledger
from .lifecycle import Lifecycle
from .machine import Machine
from .mounts import Mounts
from .pauses import Pauses
from .sandbox import Sandbox
from .terminals import Terminals

_RETRY_SECONDS = 86400
Due = Callable[[], bool]


@dataclass
class _Watch:
    machine: Machine | None = None
    idleness: asyncio.Task[None] | None = None
    deadlines: dict[str, asyncio.TimerHandle] = field(default_factory=dict)


class Supervisor:
    def __init__(
        self,
        ledger: Ledger,
        lifecycle: Lifecycle,
        pauses: Pauses,
        mounts: Mounts,
        terminals: Terminals,
        background: Background,
    ) -> None:
        self._ledger, self._lifecycle, self._pauses = ledger, lifecycle, pauses
        self._mounts, self._terminals, self._background = mounts, terminals, background
        self._watches: dict[Sandbox, _Watch] = {}
        ledger.on_change = self._follow

    async def renew_lease(self, sandbox: Sandbox, seconds: float) -> None:
        await self._lifecycle.set_lease(sandbox, seconds)
        if sandbox in self._watches:
            self._schedule_lease(sandbox)

    def _follow(self, sandbox: Sandbox) -> None:
        info, first = sandbox.info, sandbox not in self._watches
        watch = self._watches.setdefault(sandbox, _Watch())
        if watch.machine is not sandbox.machine:
            if watch.idleness:
                watch.idleness.cancel()
            watch.machine = sandbox.machine
            if sandbox.machine:
                self._watch_machine(sandbox, sandbox.machine)
                if info.idle_pause:
                    watch.idleness = self._background.start(self._pause_when_idle(sandbox, sandbox.machine))
                if not first:
                    self._background.start(self._terminals.await_viewers(sandbox))
        if info.state == "destroyed":
            for timer in self._watches.pop(sandbox).deadlines.values():
                timer.cancel()
            return
        left = (info.expires_at - datetime.now(UTC)).total_seconds() if info.expires_at else None
        self._schedule(sandbox, "ttl", left, lambda due: self._expire(sandbox, due))
        if first:
            self._schedule_lease(sandbox)
            if info.state == "paused":
                self._pauses.park(sandbox)

    def _schedule_lease(self, sandbox: Sandbox) -> None:
        reason = "its client stopped renewing its lease"

        def expire(due: Due) -> Awaitable[None]:
            return self._mounts.expire(sandbox, reason, lambda: due() and sandbox.info.lease is not None)

        self._schedule(sandbox, "lease", sandbox.info.lease, expire)

    def _schedule(
        self, sandbox: Sandbox, name: str, seconds: float | None, act: Callable[[Due], Awaitable[None]]
    ) -> None:
        """Replaces the deadline of that name, even one that has passed and is waiting its turn."""
        deadlines = self._watches[sandbox].deadlines
        if earlier := deadlines.pop(name, None):
            earlier.cancel()
        if seconds is None:
            return

        def due() -> bool:
            return deadlines.get(name) is timer

        deadlines[name] = timer = asyncio.get_running_loop().call_later(seconds, self._insist, lambda: act(due))

    def _insist(self, act: Callable[[], Awaitable[None]]) -> None:
        async def until_done() -> None:
            async for _ in attempts(_RETRY_SECONDS, first=0.5, longest=30):
                with contextlib.suppress(UnavailableError):
                    return await act()
            return None

        self._background.start(until_done())

    async def _expire(self, sandbox: Sandbox, due: Due) -> None:
        if sandbox.info.on_expiry == "destroy":
            return await self._mounts.expire(sandbox, "its time to live ended", due)
        # Its owner wants its state kept, so one that cannot be paused runs on until it can.
        if not await self._try_to_pause(sandbox, self._pauses.pause(sandbox, "ttl", lambda: due() and _live(sandbox))):
            await asyncio.sleep(60)
            raise UnavailableError
        return None

    async def _pause_when_idle(self, sandbox: Sandbox, machine: Machine) -> None:
        seconds = sandbox.info.idle_pause or 0
        while sandbox.machine is machine:
            since = await until_idle(sandbox, machine, seconds)

            def due(since: float = since) -> bool:
                return sandbox.machine is machine and not sandbox.channel.in_use and sandbox.channel.last_used <= since

            if not await self._try_to_pause(sandbox, self._pauses.pause(sandbox, "idle", due)):
                await asyncio.sleep(60)

    async def _try_to_pause(self, sandbox: Sandbox, pausing: Awaitable[None]) -> bool:
        try:
            await pausing
        except HutchError as error:
            self._ledger.note(sandbox, "pause_failed", str(error)[:1000])
            return False
        return True

    def _watch_machine(self, sandbox: Sandbox, machine: Machine) -> None:
        limit = f"its memory limit of {format_size(sandbox.info.memory)}"

        def fail(reason: str) -> None:
            self._insist(
                lambda: self._lifecycle.end(
                    sandbox,
                    "failed",
                    reason,
                    lambda: sandbox.machine in (machine, None) and sandbox.info.state == "running",
                )
            )

        def died(how: str) -> None:
            with contextlib.suppress(OSError):
                if machine.memory.at_limit:
                    how = f"out of memory: it reached {limit}, and {how}"
                elif machine.cgroup.oom_kills():
                    how = f"out of memory: the host's kernel killed it, and {how}"
                elif machine.cgroup.tasks_refused():
                    how = f"it started too many processes, and {how}"
            sandbox.ending = "failed", how
            sandbox.channel.close(sandbox.not_running)
            fail(how)

        machine.memory.on_kill = lambda message: self._ledger.note(sandbox, "oom", message)
        machine.memory.on_defeat = lambda: fail(f"out of memory: killing processes did not bring it under {limit}")
        machine.memory.start()
        machine.when_it_exits(died)


def _live(sandbox: Sandbox) -> bool:
    return sandbox.info.state in ("running", "paused")
