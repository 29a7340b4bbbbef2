"""A sandbox as the daemon holds it in memory."""

import asyncio

from ..models.errors import NotRunningError, UnavailableError
from ..models.records import State
from ..store.sandboxes import SandboxRecord
from .channel import Channel
from .machine import Machine


class Sandbox:
    def __init__(self, record: SandboxRecord) -> None:
        self.record, self.info = record, record.info
        self.machine: Machine | None = None
        # The state and reason that it is about to be recorded with.
        self.ending: tuple[State, str | None] | None = None
        self.guard: asyncio.Task[None] | None = None
        self.queueing: asyncio.Timeout | None = None
        self.deadlines: dict[str, asyncio.TimerHandle] = {}
        # Held for a whole change of state, so that changes happen in turn. No command ever waits for it.
        self.changing = asyncio.Lock()

    @property
    def channel(self) -> Channel:
        if self.info.state == "starting":
            raise UnavailableError(f"Sandbox {self.label} is still starting.")
        if not self.machine:
            raise self.not_running()
        return self.machine.channel

    @property
    def label(self) -> str:
        return self.info.name or self.info.id

    def not_running(self) -> NotRunningError:
        state, reason = self.ending or (self.info.state, self.info.reason)
        what = "has failed" if state == "failed" else "was destroyed"
        return NotRunningError(f"Sandbox {self.label} {what}: {reason or 'it did not start'}.")
