"""Tells when a sandbox has been idle: no request open or made, and no process busy."""

import asyncio
import contextlib
import time

from pydantic import BaseModel

from ..models.errors import HutchError
from .machine import Machine
from .sandbox import Sandbox

# A server that only waits still wakes now and then, and CPU time is counted in whole ticks.
_BUSY_SHARE, _TICK_SECONDS = 0.02, 0.01
_CHECKS, _LONGEST_GAP_SECONDS = 4, 30


class _Activity(BaseModel):
    cpu: float
    mark: int


async def until_idle(sandbox: Sandbox, machine: Machine, seconds: float) -> float:
    """Returns the moment since which it has been."""
    since, first = time.monotonic(), None
    while True:
        now = None
        if not sandbox.channel.in_use and not sandbox.changing.locked():
            with contextlib.suppress(HutchError):
                now = await machine.channel.call("activity", {}, _Activity)
        if (
            not (now and first)
            or sandbox.channel.last_used > since
            or now.mark != first.mark
            or now.cpu - first.cpu > _BUSY_SHARE * seconds + _TICK_SECONDS
        ):
            since, first = time.monotonic(), now
        elif time.monotonic() - since >= seconds:
            return since
        await asyncio.sleep(min(seconds / _CHECKS, _LONGEST_GAP_SECONDS))
