"""Stops a machine that has nothing to do, so that it uses no CPU at all.

Builds of gVisor before mid-2026 poll, at about 3% of a core for each idle sandbox. A machine dozes only when
no call is under way and its agent is its only process, so nothing in it can tell, and the next call wakes it.
"""

import asyncio
import contextlib

from ..models.errors import HutchError
from ..runtimes.interface import Instance
from .channel import Channel

_SOONEST, _LATEST = 0.1, 16.0


class Doze:
    def __init__(self, instance: Instance, channel: Channel) -> None:
        self._instance, self._channel = instance, channel
        self._dozing = True  # An earlier daemon may have left it so.
        self._calls = self._started = 0
        self._timer: asyncio.TimerHandle | None = None
        self._check: asyncio.Task[None] | None = None
        self._closed = False
        self.quiet = asyncio.Event()

    def begin(self) -> None:
        """It stays awake until the matching `end`."""
        self._calls += 1
        self._started += 1
        self.quiet.clear()
        self._cancel_timer()
        if self._dozing and not self._closed:
            self._instance.wake()
            self._dozing = False

    def end(self, timed_out: bool = False) -> None:
        if timed_out and not self._closed:
            self._instance.wake()  # Also continues an agent that root inside has stopped.
        self._calls -= 1
        if not self._calls:
            self.quiet.set()
        self._check_in(_SOONEST)

    def now(self) -> None:
        """Without asking the agent: for a machine that is known to be idle, or that must not run."""
        if not self._calls and not self._closed:
            self._cancel_timer()
            self._instance.doze()
            self._dozing = True

    def close(self) -> None:
        self._closed = True
        self._cancel_timer()
        if self._check:
            self._check.cancel()

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check_in(self, seconds: float) -> None:
        def start() -> None:
            self._check = asyncio.create_task(self._doze_if_idle(seconds))

        self._cancel_timer()
        if not self._calls and not self._closed:
            self._timer = asyncio.get_running_loop().call_later(seconds, start)

    async def _doze_if_idle(self, waited: float) -> None:
        idle, expected = False, self._started + 1
        with contextlib.suppress(HutchError):
            idle = await self._channel.call("idle", {}, bool)
        if self._started != expected:  # Another call may have started a process since the agent looked.
            return
        if idle:
            self.now()
        else:
            self._check_in(min(2 * waited, _LATEST))
