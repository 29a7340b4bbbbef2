"""What sandboxes have used lately. It is kept in memory, and only for those that somebody may ask about."""

import asyncio
import contextlib
import time
from collections import deque
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Annotated

from pydantic import BaseModel, Field

from ..models.errors import HutchError
from ..models.records import Sample
from .background import Background
from .directory import Directory
from .sandbox import Sandbox

_EVERY_SECONDS, _KEPT = 5, 720


class _Reading(BaseModel):
    cpu: Annotated[float, Field(ge=0, le=1e12)] = 0
    busy: bool = True


@dataclass
class _History:
    samples: deque[Sample] = field(default_factory=lambda: deque(maxlen=_KEPT))
    reading: _Reading | None = None
    read_at: float = 0


class Usage:
    def __init__(self, directory: Directory, background: Background) -> None:
        self._directory, self._background = directory, background
        self._histories: dict[str, _History] = {}

    def follow(self, sandbox: Sandbox) -> None:
        if sandbox.info.id not in self._histories:
            self._histories[sandbox.info.id] = history = _History()
            self._background.start(self._keep_sampling(sandbox, history))

    async def of(self, sandbox: Sandbox) -> list[Sample]:
        """Oldest first."""
        self.follow(sandbox)
        if not (history := self._histories[sandbox.info.id]).samples:
            await _sample(sandbox, history)
        return list(history.samples)

    async def _keep_sampling(self, sandbox: Sandbox, history: _History) -> None:
        while self._directory.holds(sandbox):
            await asyncio.sleep(_EVERY_SECONDS)
            await _sample(sandbox, history)
        del self._histories[sandbox.info.id]


async def _sample(sandbox: Sandbox, history: _History) -> None:
    if not (machine := sandbox.machine):
        return
    before, info, now = history.reading, sandbox.info, datetime.now(UTC)
    if before and not before.busy and sandbox.channel.last_used < history.read_at:  # It is not woken to say so.
        history.samples.append(replace(history.samples[-1], taken_at=now, cpus=0))
        return
    with contextlib.suppress(HutchError, OSError):
        began = time.monotonic()
        reading = await machine.channel.call("usage", {}, _Reading)
        disk, memory = info.disk - await machine.allotment.disk_room(), machine.cgroup.memory_held()
        # At first there is only its whole life to go by, and a snapshot's guest has had an earlier one.
        used = reading.cpu - before.cpu if before else 0 if info.snapshot else reading.cpu
        seconds = (now - (history.samples[-1].taken_at if before else info.created_at)).total_seconds()
        cpus = min(max(used / max(seconds, 0.1), 0), info.cpus)
        history.reading, history.read_at = reading, began
        history.samples.append(Sample(now, cpus, min(memory, info.memory), min(max(disk, 0), info.disk)))
