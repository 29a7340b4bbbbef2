"""A sandbox as the daemon holds it in memory."""

import asyncio

from ..models.errors import HutchError, NotRunningError, PausedError, UnavailableError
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
        self.queueing: asyncio.Timeout | None = None
        # Held for a whole change of state, so that changes happen in turn.
        self.changing = asyncio.Lock()
        # Held for the whole of a snapshot, most of which does not involve the sandbox.
        self.snapshotting = asyncio.Lock()
        # Held from reading a file until it has been written back.
        self.editing = asyncio.Lock()
        self.channel = Channel()
        self.channel.close(self.not_running)

    @property
    def label(self) -> str:
        return self.info.name or self.info.id

    def not_running(self) -> HutchError:
        state, reason = self.ending or (self.info.state, self.info.reason)
        if state == "starting":
            return UnavailableError(f"Sandbox {self.label} is still starting.")
        if state == "paused":
            if self.info.paused_by == "pressure":
                return PausedError(f"Sandbox {self.label} is paused until the host has room again.")
            why = " because its time to live ended" if self.info.paused_by == "ttl" else ""
            return PausedError(f"Sandbox {self.label} is paused{why}. Resume it first.")
        what = "has failed" if state == "failed" else "was destroyed"
        return NotRunningError(f"Sandbox {self.label} {what}: {reason or 'it did not start'}.")
