"""The parts that keep a node running and say how it stands, put together."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime, timedelta

from ..home import Home
from ..host.disks import size_of
from ..models.errors import HutchError
from ..models.health import Occupant, Slo
from ..models.records import Collected
from ..models.requests import CollectGarbage
from ..sandboxes.background import Background
from ..sandboxes.pressure import CRITICAL
from ..sandboxes.service import Sandboxes
from ..store import audit, tallies
from ..store.backlog import Backlog
from ..tasks import retention
from ..tasks.service import Tasks
from ..telemetry.logs import log
from ..telemetry.metrics import LOOP_LAG
from ..telemetry.traces import Traces
from . import slos
from .gauges import Gauges
from .health import Health
from .log_files import LogFiles
from .relief import Relief
from .tokens import Tokens

_TALLY_SECONDS, _FORGET_SECONDS, _RECOVERY_SECONDS = 60, 3600, 300
# A daemon that is later than this at its periodic work has been as good as down.
_LATE_SECONDS = 30


class Operations:
    """Each of the `chores` is called every few seconds."""

    def __init__(self, home: Home, sandboxes: Sandboxes) -> None:
        self.home, self.sandboxes, config, node = home, sandboxes, sandboxes.config, sandboxes.workshop.node
        self.backlog = Backlog(home.backlog, sandboxes.database, node)
        self.traces = Traces(home.spans, config.tracing.endpoint, config.tracing.headers, config.tracing.sample, node)
        self.tasks = Tasks(home, sandboxes, self.backlog, self.traces)
        self.tokens = Tokens(sandboxes.database, sandboxes.keyring)
        self.health = Health(home, sandboxes, self.tasks)
        self._logs = LogFiles(home.log, config.logs)
        self.chores: list[Callable[[], object]] = [self._logs.rotate]
        self._background, self._tallied_at, self._without_storage = Background(), time.time(), 0.0
        self._planned = False

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Operations]:
        await self.backlog.open()
        await self.tokens.load(self.home.token)
        try:
            async with self.tasks.running():
                yield self
        finally:
            await self._background.close()
            with contextlib.suppress(HutchError, OSError):
                self.home.alive.unlink(missing_ok=True) if self._planned else self.home.alive.touch()
                self._tally()
                await self.backlog.deliver()

    def go_on(self, began: float) -> None:
        """For when the daemon, which `began` then, is serving."""
        self.tasks.go_on()
        self._tallied_at = now = time.time()
        if self.home.alive.exists():
            self._tally_outage(self.home.alive.stat().st_mtime, now)
            self.backlog.judge("recoveries", now - began < _RECOVERY_SECONDS and not self.sandboxes.adoption.failures)
        spools = self.backlog.keep_delivering(), self.traces.keep_delivering()
        for loop in (*spools, Relief(self.sandboxes).keep_relieving(), self._keep_house(), self._keep_forgetting()):
            self._background.start(loop)

    def plan_to_stop(self) -> None:
        """The time until the next start is then no outage."""
        self._planned = True

    async def drain(self, drained: bool) -> None:
        self.sandboxes.pressure.drain(drained)
        log.info("drained" if drained else "no longer drained")
        await self.sandboxes.pools.hold("drained") if drained else self.sandboxes.pools.release("drained")
        self.tasks.facilities.changed.set()

    async def slos(self) -> list[Slo]:
        self._tally()
        with contextlib.suppress(HutchError):  # On a full disk, what is in the store still tells something.
            await self.backlog.deliver()
        return await slos.report(self.sandboxes.database, self.sandboxes.config.slos)

    async def metrics(self) -> bytes:
        return Gauges(self.sandboxes, self.tasks, await self.slos()).exposition()

    async def collect_garbage(self, request: CollectGarbage) -> list[Collected]:
        tasks, dry_run = self.tasks, request.dry_run
        found = await retention.collect(tasks.facilities, tasks.registry, request.tasks_older_than, dry_run)
        return found + await self.sandboxes.garbage.collect(dry_run, request.all) + self._logs.collect(dry_run)

    async def occupants(self) -> list[Occupant]:
        """Largest first."""
        home, running = self.home, 0
        for sandbox in self.sandboxes.directory:
            with contextlib.suppress(OSError):  # It has just died.
                running += sandbox.machine.disk_used() if sandbox.machine else 0
        places = {
            "snapshots and paused sandboxes": [home.snapshots],
            "images, runtimes and build steps": [home.parts],
            "templates": [home.templates],
            "volumes": [home.volumes],
            "tasks": [home.tasks],
            "databases": list(home.path.glob("*.db*")),
            "logs": list(home.path.glob("*.log*")),
        }
        found = await asyncio.to_thread(lambda: [Occupant(k, sum(map(size_of, v))) for k, v in places.items()])
        return sorted([Occupant("running sandboxes", running), *found], key=lambda each: -each.size)

    async def _keep_house(self) -> None:
        every = self.sandboxes.config.pressure.check_every
        while True:
            for chore in (self.home.alive.touch, *self.chores):
                with contextlib.suppress(OSError):  # The disk is full.
                    chore()
            before = time.time()
            await asyncio.sleep(every)
            LOOP_LAG.observe(late := max((now := time.time()) - before - every, 0))
            if late > _LATE_SECONDS:
                self._tally_outage(now - late, now)
                self._tallied_at += late
            self._without_storage += every * (self.sandboxes.pressure.storage().level >= CRITICAL)
            if now - self._tallied_at >= _TALLY_SECONDS:
                self._tally()

    async def _keep_forgetting(self) -> None:
        database, kept = self.sandboxes.database, timedelta(seconds=self.sandboxes.config.logs.keep_audit)
        while True:
            await asyncio.sleep(min(kept.total_seconds(), _FORGET_SECONDS))
            with contextlib.suppress(HutchError):
                await database.run(tallies.forget, time.time() - 2 * slos.LONGEST_WINDOW)
                while await database.run(audit.forget_some, datetime.now(UTC) - kept):
                    pass

    def _tally(self) -> None:
        seconds, self._tallied_at = max(time.time() - self._tallied_at, 0), time.time()
        self.backlog.tally("uptime", seconds, 0)
        self.backlog.tally("storage", max(seconds - self._without_storage, 0), self._without_storage)
        self._without_storage = 0

    def _tally_outage(self, start: float, end: float) -> None:
        """Period by period, so that a long one does not count as all within the last hour."""
        while end > max(start, time.time() - slos.LONGEST_WINDOW):
            self.backlog.tally("uptime", 0, min(end - start, tallies.PERIOD), at=end)
            end -= tallies.PERIOD
