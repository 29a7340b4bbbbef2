"""Keeps sandboxes from filling the host's disk between them: their limits may add up to more than it has."""

import asyncio
import contextlib
import re
from collections.abc import Callable
from pathlib import Path

from ..telemetry.logs import log
from .capacity import Capacity
from .machine import Machine

# No disk fills faster than this, so there is no need to look sooner than it could take.
_BYTES_PER_SECOND = 2 << 30
_SOONEST, _LATEST = 0.1, 10.0


async def guard_host_disk(capacity: Capacity, in_use: Callable[[], list[Machine]]) -> None:
    """While the host is into its reserve, every sandbox's disk is full."""
    frozen = False
    while True:
        spare = _spare(capacity, in_use)
        if spare < 0 or frozen:
            if frozen != (spare < 0):
                log.warning("the host's disk is nearly full" if spare < 0 else "the host's disk has room again")
            frozen = spare < 0
            for machine in in_use():
                machine.allotment.freeze_disk(frozen)
        await asyncio.sleep(1 if frozen else min(max(spare / _BYTES_PER_SECOND, _SOONEST), _LATEST))


def _spare(capacity: Capacity, in_use: Callable[[], list[Machine]]) -> int:
    """The host's file system hears of a sandbox's writes only as they leave the cache."""
    spare = capacity.disk_spare()
    unwritten = int(re.findall(rb"Dirty: +(\d+)", Path("/proc/meminfo").read_bytes())[0]) << 10
    if unwritten <= spare:  # Then it is not worth asking whose they are.
        return spare - unwritten
    for machine in in_use():
        with contextlib.suppress(OSError):
            spare -= machine.cgroup.unwritten()
    return spare
