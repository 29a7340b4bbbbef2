"""Holds a sandbox to its memory limit without losing it.

At the limit its processes stall, the agent among them. So the host lends it some memory, has the agent kill the
largest process, and takes the loan back.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Annotated

from pydantic import BaseModel, Field

from ..host.backoff import attempts
from ..host.cgroups import MEMORY_HEADROOM
from ..models.errors import HutchError
from ..models.units import format_size
from .allotment import Allotment
from .channel import Channel

RELIEF_SECONDS = 15
_LOAN = 64 << 20
# With less than this to spare, a sandbox would spend its time evicting the code that it runs.
_SLACK = 8 << 20
_RELEASE_SECONDS = 1.5


class Victim(BaseModel):
    name: Annotated[str, Field(max_length=64)]
    pid: Annotated[int, Field(ge=0, lt=1 << 32)]
    resident: Annotated[int, Field(ge=0, lt=1 << 60)]


class MemoryGuard:
    """`on_kill` is told what was killed. `on_defeat` is called if the limit could not be met in time."""

    def __init__(self, allotment: Allotment, channel: Channel) -> None:
        self.on_kill: Callable[[str], object] = lambda message: None
        self.on_defeat: Callable[[], object] = lambda: None
        self._allotment, self._cgroup, self._channel = allotment, allotment.cgroup, channel
        self._lent = 0
        self._task: asyncio.Task[None] | None = None
        self._lowering: asyncio.Task[bool] | None = None

    @property
    def at_limit(self) -> bool:
        return bool(self._lent)

    @property
    def _limit(self) -> int:
        return self._allotment.memory_ceiling

    def start(self) -> None:
        if not self._task or self._task.done():
            self._task = asyncio.create_task(self._guard())

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()

    async def stop(self) -> None:
        """Returns when it will touch the limit no more."""
        self.cancel()
        if pending := [task for task in (self._task, self._lowering) if task and not task.done()]:
            await asyncio.wait(pending)

    async def _guard(self) -> None:
        with contextlib.suppress(OSError):  # The cgroup has gone with the sandbox.
            await self._run()
            self.on_defeat()

    async def _run(self) -> None:
        alarmed = asyncio.Event()
        if self._allotment.memory_lifted and self._excess() <= _SLACK:
            # On a thread, as the kernel may first have to write out a snapshot's worth of cache.
            self._lowering = asyncio.create_task(asyncio.to_thread(self._take_back))
            await asyncio.shield(self._lowering)
        # An earlier daemon may have died with a loan outstanding.
        if self._excess() > _SLACK or not self._take_back():
            alarmed.set()
        lender = asyncio.create_task(self._lend_on_alarm(alarmed))
        try:
            while True:
                await alarmed.wait()
                alarmed.clear()  # Not afterwards, which would miss a loan made just as the last was taken back.
                try:
                    await asyncio.wait_for(self._relieve(), RELIEF_SECONDS)
                except TimeoutError:
                    return
        finally:
            lender.cancel()

    async def _lend_on_alarm(self, alarmed: asyncio.Event) -> None:
        with contextlib.suppress(OSError):  # The cgroup has gone with the sandbox.
            async for _ in self._cgroup.memory_alarms():
                if self._cgroup.stalled(self._limit + self._lent - _SLACK):
                    # It may hold more than was lent: by an earlier daemon's loan, or because version 2 only slows it.
                    taken = max(self._lent, self._cgroup.memory_held() - self._limit)
                    self._lent = min(taken + _LOAN, MEMORY_HEADROOM)
                    self._cgroup.limit_memory(self._limit + self._lent)
                    alarmed.set()

    async def _relieve(self) -> None:
        async for _ in attempts(RELIEF_SECONDS + 1, first=0.01):
            if (excess := self._excess()) > 0:
                await self._kill_largest(excess)
            elif self._take_back():
                return

    async def _kill_largest(self, excess: int) -> None:
        try:
            victims = await self._channel.call("free_memory", {"needed": excess}, list[Victim], urgent=True)
        except HutchError:
            return
        self._report(victims)
        # Memory comes back some time after the kill. While it still is, an innocent process must not be next.
        lowest = None
        while (excess := self._excess()) > 0 and (lowest is None or excess < lowest - _SLACK):
            lowest = excess
            async for _ in attempts(_RELEASE_SECONDS):
                if self._excess() <= 0:
                    break

    def _report(self, victims: list[Victim]) -> None:
        if victims:
            first, others = victims[0], f" and {len(victims) - 1} more" if len(victims) > 1 else ""
            self.on_kill(
                f"killed {first.name!r} (pid {first.pid}, {format_size(first.resident)}){others}: "
                f"the sandbox reached its memory limit of {format_size(self._allotment.limits.memory)}"
            )

    def _excess(self) -> int:
        return self._cgroup.memory_held() - (self._limit - _SLACK)

    def _take_back(self) -> bool:
        try:
            self._cgroup.limit_memory(self._limit)
        except OSError:
            return False
        self._lent, self._allotment.memory_lifted = 0, False
        return True
