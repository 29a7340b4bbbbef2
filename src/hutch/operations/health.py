"""Whether the daemon can take work, and whether each thing that it depends on does its job."""

import asyncio
import os
import resource
import tempfile
from collections.abc import Awaitable
from datetime import UTC, datetime, timedelta
from pathlib import Path

from ..home import Home
from ..models.errors import HutchError, UnavailableError
from ..models.health import Check
from ..sandboxes.pressure import CRITICAL, LEVELS, Shortage, used_inodes
from ..sandboxes.service import Sandboxes
from ..store import tallies
from ..tasks.service import Tasks

_SECONDS = 5
_NEARLY = 0.9
_RENEW_WITHIN = timedelta(days=30)


class Health:
    """`certificate_ends` is when that of the API's TLS does."""

    def __init__(self, home: Home, sandboxes: Sandboxes, tasks: Tasks) -> None:
        self.certificate_ends: datetime | None = None
        self._home, self._sandboxes, self._tasks = home, sandboxes, tasks

    async def readiness(self) -> list[Check]:
        """Any that has failed would have a new sandbox or task refused."""
        sandboxes, pressure = self._sandboxes, self._sandboxes.pressure
        queued, limit = len(self._tasks.scheduler.queued()), sandboxes.config.tasks.queue
        closed = "it is shutting down" if sandboxes.lifecycle.closing else "it is drained" * pressure.drained
        hanging, full = sandboxes.boots.hanging(), sandboxes.capacity.why_full()
        runtime = f"{', '.join(hanging)} keeps timing out" if hanging else str(sandboxes.workshop.runtimes.default)
        usual_hangs = sandboxes.workshop.runtimes.default.name in hanging
        return [
            _check("admission", closed or "open", failed=bool(closed)),
            _of_shortage("storage", pressure.storage()),
            _of_shortage("memory", pressure.memory()),
            _check("capacity", full or f"room for {sandboxes.capacity.headroom()} more", failed=bool(full)),
            _check("queue", f"{queued} of {limit} tasks", queued >= _NEARLY * limit, queued >= limit),
            _check("runtime", runtime, bool(hanging), usual_hangs),
            await _trying("database", "answers", sandboxes.database.run(tallies.since, {"uptime": [float("inf")]})),
        ]

    async def depth(self) -> list[Check]:
        sandboxes, counts = self._sandboxes, {("uptime", 0): (0.0, 0.0)}
        used, descriptors = used_inodes(os.statvfs(self._home.path)), len(os.listdir("/proc/self/fd"))
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        stuck = [
            f"{pool.image or pool.snapshot}: {pool.error}" for pool in sandboxes.pools.describe(None) if pool.error
        ]
        orphans, working = len(sandboxes.adoption.orphans), self._tasks.is_working()
        ready, *tried = await asyncio.gather(
            self.readiness(),
            _trying("writes", "the database takes them", sandboxes.database.run(tallies.add, "", counts)),
            _trying("files", "the home takes them", asyncio.to_thread(_write_in, self._home.path)),
            _trying("egress", "answers", self._ask_egress()),
        )
        checks = [
            *ready,
            *tried,
            _check("inodes", f"{used:.0%} are used", used > _NEARLY, used >= 1),
            _check("descriptors", f"{descriptors} of {most} are open", descriptors > _NEARLY * most),
            _check("scheduler", "runs" if working else "has stopped; restart the daemon", failed=not working),
            _check("pools", f"{len(stuck)} cannot be refilled" if stuck else "can be refilled", bool(stuck)),
            _check("orphans", f"{orphans} live sandboxes have no record", bool(orphans)),
        ]
        if ends := self.certificate_ends:
            left = ends - datetime.now(UTC)
            checks.append(_check("certificate", f"ends on {ends:%F}", left < _RENEW_WITHIN, left <= timedelta()))
        return checks

    async def _ask_egress(self) -> None:
        if not await self._sandboxes.workshop.gateway.confirm():
            raise UnavailableError("its process is not running; see egress.log")


def _write_in(directory: Path) -> None:
    with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
        file.write(b"probe")
        os.fsync(file.fileno())


def _check(name: str, detail: str, warning: bool = False, failed: bool = False) -> Check:
    return Check(name, "failed" if failed else "warning" if warning else "ok", detail)


def _of_shortage(name: str, shortage: Shortage) -> Check:
    level = f"{LEVELS[shortage.level]}: " * bool(shortage.level)
    return _check(name, level + shortage.reason, bool(shortage.level), shortage.level >= CRITICAL)


async def _trying(name: str, success: str, work: Awaitable[object]) -> Check:
    try:
        await asyncio.wait_for(work, _SECONDS)
    except (HutchError, OSError) as error:
        return _check(name, str(error) or f"no answer within {_SECONDS} s", failed=True)
    return _check(name, success)
