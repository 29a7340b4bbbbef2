"""Tells when a sandbox has been idle: no request open or made, and no process busy."""

import asyncio
import contextlib
import time

from pydantic import BaseModel

from ..models.errors import HutchError
from .machine import Machine
from .sandbox import Sandbox

# A server that only waits still wakes now and then, and CPU time is counted in whole ticks.
_BUSY_SHARE, _NOISE_SECONDS = 0.02, 0.01
_LAST_GAP_SECONDS, _LONGEST_GAP_SECONDS = 0.25, 15


class Activity(BaseModel):
    cpu: float
    mark: int

    def is_quiet(self, before: Activity, seconds: float) -> bool:
        return self.mark == before.mark and self.cpu - before.cpu <= _BUSY_SHARE * seconds + _NOISE_SECONDS


async def until_idle(sandbox: Sandbox, machine: Machine, seconds: float) -> float:
    """Returns the moment since which it has been."""
    since, gap, last = time.monotonic(), 0.0, None
    while True:
        now = None
        if not sandbox.channel.in_use and not sandbox.changing.locked():
            with contextlib.suppress(HutchError):
                now = await machine.channel.call("activity", {}, Activity)
        quiet = now and last and now.is_quiet(last, gap)
        if not quiet or sandbox.channel.last_used > since:
            since = time.monotonic()
        elif time.monotonic() - since >= seconds and gap <= _LAST_GAP_SECONDS:
            return since
        # The last look is a short one, or a process that had only just got busy would pass for idle.
        left = seconds - (time.monotonic() - since)
        gap, last = min(max(left - _LAST_GAP_SECONDS, _LAST_GAP_SECONDS), _LONGEST_GAP_SECONDS), now
        await asyncio.sleep(gap)
