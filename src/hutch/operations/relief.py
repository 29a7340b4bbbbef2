"""What the daemon does at each level of pressure, and undoes when that has passed."""

import asyncio
import contextlib
import time

from ..models.errors import HutchError
from ..sandboxes.admission import UNDER_WAY
from ..sandboxes.pressure import CRITICAL, DEGRADED, EMERGENCY, LEVELS, NORMAL
from ..sandboxes.sandbox import Sandbox
from ..sandboxes.service import Sandboxes
from ..telemetry.logs import log
from ..telemetry.metrics import LEVEL_CHANGES

_COLLECT_SECONDS = 300


class Relief:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes, self._pressure, self._settings = sandboxes, sandboxes.pressure, sandboxes.config.pressure
        self._level, self._level_since, self._collect_at = NORMAL, 0.0, 0.0
        # Those that could not be saved, or not resumed, at this level. Each try costs them a standstill.
        self._tried: set[Sandbox] = set()

    async def keep_relieving(self) -> None:
        while True:
            try:
                await self._look()
            except (HutchError, OSError) as error:
                log.warning("the pressure on the host cannot be relieved", error=str(error))
            await asyncio.sleep(self._settings.check_every)

    async def _look(self) -> None:
        sandboxes, worst, now = self._sandboxes, self._pressure.worst(), time.monotonic()
        if worst.level != self._level:
            (log.warning if worst.level else log.info)(f"the level is {LEVELS[worst.level]}", reason=worst.reason)
            LEVEL_CHANGES.labels(LEVELS[worst.level]).inc()
            self._level, self._level_since, self._collect_at = worst.level, now, now
            self._tried.clear()
        if worst.level >= CRITICAL:
            await sandboxes.pools.hold("pressure")
        else:
            await self._resume()
            sandboxes.pools.release("pressure")
        if worst.level == EMERGENCY and now - self._level_since >= self._settings.emergency_after:
            await self._pause()
        if (storage := self._pressure.storage().level) >= DEGRADED and now >= self._collect_at:
            self._collect_at = now + _COLLECT_SECONDS
            await sandboxes.garbage.collect(all_steps=storage >= CRITICAL)

    async def _pause(self) -> None:
        """For memory the largest go first. For storage, tasks do, as nobody is there to deal with a full disk."""
        sandboxes, held = self._sandboxes, dict[Sandbox, int]()
        for sandbox in sandboxes.directory:
            if sandbox.machine and sandbox not in self._tried:
                with contextlib.suppress(OSError):  # It has just died.
                    held[sandbox] = sandbox.machine.cgroup.memory_held()
        for sandbox in sorted(held, key=held.__getitem__, reverse=self._pressure.memory().level == EMERGENCY):
            unattended = UNDER_WAY in sandbox.record.annotations and self._pressure.storage().level == EMERGENCY
            if unattended or self._pressure.memory().level == EMERGENCY:
                self._tried.add(sandbox)
                sandboxes.capacity.last_resort = True
                try:
                    await sandboxes.pauses.pause(sandbox, "pressure", lambda sandbox=sandbox: bool(sandbox.machine))  # type: ignore[misc]
                except HutchError as error:
                    log.warning("a sandbox cannot be paused", sandbox=sandbox.info.id, error=str(error))
                finally:
                    sandboxes.capacity.last_resort = False

    async def _resume(self) -> None:
        for sandbox in self._sandboxes.directory:
            if sandbox.info.paused_by == "pressure" and sandbox not in self._tried:
                try:
                    await self._sandboxes.pauses.resume(sandbox)
                except HutchError as error:
                    if not error.retry_after:
                        self._tried.add(sandbox)
                        log.warning("a sandbox cannot be resumed", sandbox=sandbox.info.id, error=str(error))
