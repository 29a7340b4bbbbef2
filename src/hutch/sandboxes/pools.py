"""Where machines come from: a pool of ones that are already running and checked, or else a cold start."""

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from ..host.backoff import attempts
from ..models.errors import ConflictError, HutchError, NotFoundError
from ..models.records import PoolInfo
from ..store import pools as stored
from ..store.database import Database
from ..telemetry.logs import log
from ..telemetry.metrics import POOL_CLAIMS
from .access import Access
from .background import Background
from .boots import Boots, bind_or_destroy
from .capacity import Capacity
from .machine import ClaimFailed, Machine
from .origin import Origin
from .origins import SNAPSHOT_MARK, Origins
from .projects import Projects
from .rehearsal import rehearse
from .spares import Spares

_CHECK_SECONDS = 3
# A refill waits for this long a lull in creates, so that it does not slow their first commands.
_LULL_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 30
_FIRST_CALL_SECONDS, _TURN_SECONDS = 0.015, 0.04


@dataclass
class _Retry:
    """When something that could not be refilled is next tried."""

    pause: float = 0.0
    at: float = 0.0

    def failed(self) -> None:
        self.pause = min(2 * self.pause or 0.5, _LONGEST_RETRY_SECONDS)
        self.at = time.monotonic() + self.pause


@dataclass
class _Pool:
    """`key` names an image or a snapshot, and `origin` is what that name stands for now."""

    project: str
    key: str
    size: int = 0
    origin: Origin | None = None
    ready: list[Machine] = field(default_factory=list)
    booting: int = 0
    hits: int = 0
    misses: int = 0
    error: str | None = None
    retry: _Retry = field(default_factory=_Retry)

    def serves(self, project: str, edition: str) -> bool:
        return self.project == project and self.origin is not None and self.origin.edition == edition

    def describe(self) -> PoolInfo:
        image, _, snapshot = self.key.partition(SNAPSHOT_MARK) if self.key[0] == SNAPSHOT_MARK else (self.key, "", "")
        return PoolInfo(image or None, snapshot or None, self.size, len(self.ready), self.hits, self.misses, self.error)


class Pools:
    """Each of the `rehearsals` is awaited for a new member, after the usual one."""

    def __init__(
        self,
        database: Database,
        origins: Origins,
        boots: Boots,
        spares: Spares,
        capacity: Capacity,
        access: Access,
        projects: Projects,
        background: Background,
    ) -> None:
        self._database, self._origins, self._boots, self._spares = database, origins, boots, spares
        self._capacity, self._access, self._background = capacity, access, background
        self._projects, self._resizing = projects, asyncio.Lock()
        projects.meters["pool"] = lambda project: sum(pool.size for pool in self.describe(project))
        self.rehearsals: list[Callable[[Origin, Machine], Awaitable[None]]] = []
        self._pools: dict[tuple[str, str], _Pool] = {}
        self._cores = len(os.sched_getaffinity(0))
        self._turns = asyncio.Semaphore(2 * self._cores)
        self._wanted = asyncio.Event()
        self._spares_retry = _Retry()
        self._holds: set[str] = set()
        self._claims = 0
        self._last_demand = 0.0

    async def load(self, defaults: dict[tuple[str, str], int]) -> None:
        for (project, key), size in (defaults | await self._database.run(stored.sizes)).items():
            self._pools[project, key] = _Pool(project, key, size)
            await self._origins.prepare_pool(project, key)
        await self.refresh()

    async def open(self) -> None:
        """Starts refilling, and waits a moment for a first member so that the very first create finds one."""
        for _ in range(max(self._cores // 2, 1)):
            self._background.start(self._refill())
        async for _ in attempts(2, longest=0.005):
            if self._holds or all(pool.ready or pool.error or not pool.size for pool in self._pools.values()):
                return

    def describe(self, project: str | None) -> list[PoolInfo]:
        """Without a `project`, those of all."""
        return [pool.describe() for pool in self._pools.values() if project in (None, pool.project) and pool.size]

    async def resize(self, project: str, reference: str, size: int) -> PoolInfo:
        known = [key for key in (reference, SNAPSHOT_MARK + reference) if (project, key) in self._pools and not size]
        key = known[0] if len(known) == 1 else self._origins.pool_key(project, reference)
        await self._origins.prepare_pool(project, key)
        async with self._resizing:
            pool = self._pools.get((project, key)) or _Pool(project, key)
            self._projects.check(project, {"pool": size - pool.size})
            await self._database.run(stored.set_size, project, key, size)
            pool = self._pools.setdefault((project, key), pool)
            pool.size, pool.error, pool.retry = size, None, _Retry()
        await self.refresh()
        return pool.describe()

    async def refresh(self) -> None:
        """For whenever a name may have come to mean something else. No stale member is left by its first await."""
        gone, surplus = [], []
        for pool in self._pools.values():
            before = pool.origin
            try:
                pool.origin = self._origins.of_pool(pool.project, pool.key)
            except (NotFoundError, ConflictError) as error:
                pool.origin, pool.error = None, str(error)
                if not pool.size or (before and before.snapshot and pool.key == SNAPSHOT_MARK + before.snapshot.id):
                    gone.append(pool)
            current = before is not None and pool.serves(pool.project, before.edition)
            if pool.origin and not current:
                pool.error, pool.retry = None, _Retry()
            surplus += [self._discard(_take(pool)) for _ in range(len(pool.ready) - pool.size * current)]
        for pool in gone:
            del self._pools[pool.project, pool.key]
        self._wanted.set()
        for pool in gone:
            await self._database.run(stored.remove, pool.project, pool.key)
        await asyncio.shield(asyncio.gather(*surplus))

    async def hold(self, why: str) -> None:
        """Empties the pools, and keeps them so until `release` has been called for each reason."""
        self._holds.add(why)
        self._spares.held = True
        surplus = [self._discard(_take(pool)) for pool in self._pools.values() for _ in list(pool.ready)]
        await asyncio.gather(self._spares.trim(0), *map(asyncio.shield, surplus))

    def release(self, why: str) -> None:
        if why in self._holds:
            self._holds.remove(why)
            self._spares.held = bool(self._holds)
            self._wanted.set()

    def members(self) -> list[Machine]:
        return [machine for pool in self._pools.values() for machine in pool.ready]

    def wants(self, machine: Machine) -> bool:
        return any(
            len(pool.ready) < pool.size for pool in self._serving(machine.manifest.project, machine.manifest.edition)
        )

    def offer(self, machine: Machine) -> bool:
        """Adds a machine that was never used, if a pool of its edition has room."""
        pools = self._serving(machine.manifest.project, machine.manifest.edition)
        if not (pool := next((p for p in pools if len(p.ready) < p.size), None)) or not machine.alive or self._holds:
            return False

        def died(how: str) -> None:
            log.warning("a pool member died", machine=machine.id, how=how)
            pool.ready.remove(machine)
            self._discard(machine)
            self._wanted.set()

        pool.ready.append(machine)
        machine.doze()
        machine.when_it_exits(died)
        return True

    async def claim(
        self, project: str, origin: Origin, bind: Callable[[bool, Machine, float], Awaitable[None]]
    ) -> Machine:
        """Finds a machine and has `bind`, which is told whether it is from a pool, make it the sandbox's.

        That is also the check on a pool member: if it fails with a ClaimFailed, a cold start takes its place.
        """
        await self._turns.acquire()
        pools = self._serving(project, origin.edition)
        pool = max(pools, key=lambda pool: len(pool.ready), default=_Pool(project, ""))
        machine = _take(pool) if pool.ready else None
        self._background.start(self._end_turn(machine), must_finish=True)
        self._claims += 1
        try:
            if machine:
                try:
                    await bind_or_destroy(machine, partial(bind, True), _CHECK_SECONDS)
                    pool.hits += 1
                    POOL_CLAIMS.labels("hit").inc()
                    return machine
                except ClaimFailed as error:
                    log.warning("a pool member failed its check", error=str(error))
            pool.misses += 1
            POOL_CLAIMS.labels("miss").inc()
            return await self._boots.start(project, origin, partial(bind, False))
        finally:
            self._claims -= 1
            self._last_demand = time.monotonic()
            self._wanted.set()

    def _serving(self, project: str, edition: str) -> list[_Pool]:
        return [pool for pool in self._pools.values() if pool.serves(project, edition)]

    async def _end_turn(self, machine: Machine | None) -> None:
        """In a burst, a few members wake and run their first commands before the next few do.

        All at once they would only get in each other's way: gVisor spins while it waits.
        """
        with contextlib.suppress(TimeoutError):
            if machine:
                await asyncio.sleep(_FIRST_CALL_SECONDS)
                await asyncio.wait_for(machine.between_calls(), _TURN_SECONDS)
        self._turns.release()

    async def _refill(self) -> None:
        while True:
            async for _ in attempts(1, first=_LULL_SECONDS):
                if not self._claims and time.monotonic() - self._last_demand >= _LULL_SECONDS:
                    break
            self._wanted.clear()
            short = [p for p in self._pools.values() if p.origin and len(p.ready) + p.booting < p.size]
            short *= not self._holds
            work: list[tuple[_Retry, Callable[[], Awaitable[None]]]] = [
                (pool.retry, partial(self._add_member, pool)) for pool in sorted(short, key=lambda p: len(p.ready))
            ]
            if self._spares.short:
                work.append((self._spares_retry, self._add_spare))
            now = time.monotonic()
            if due := [each for each in work if each[0].at <= now]:
                await self._background.finish(_attempt(*due[0]))
            else:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted.wait(), min((r.at - now for r, _ in work), default=None))

    async def _add_spare(self) -> None:
        with self._capacity.promising(0, 0):
            await self._spares.add()

    async def _add_member(self, pool: _Pool) -> None:
        if not (origin := pool.origin):
            return

        async def bind(machine: Machine, seconds: float) -> None:
            await rehearse(None if origin.guest else self._access.for_agent(), machine, seconds)
            with contextlib.suppress(HutchError, TimeoutError):  # They only save time.
                for more in self.rehearsals:
                    await asyncio.wait_for(more(origin, machine), seconds)

        pool.booting += 1
        try:
            machine = await self._boots.start(pool.project, origin, bind, background=True)
        except (HutchError, OSError) as error:
            if pool.serves(pool.project, origin.edition):
                pool.error = str(error)
            raise
        finally:
            pool.booting -= 1
        if self.offer(machine):
            pool.error = None
        else:
            self._discard(machine)

    def _discard(self, machine: Machine) -> asyncio.Task[None]:
        return self._background.start(machine.destroy(), must_finish=True)


def _take(pool: _Pool) -> Machine:
    """There is no await in here, so no two callers can take the same one."""
    machine = pool.ready.pop(0)
    machine.when_it_exits(None)
    return machine


async def _attempt(retry: _Retry, refill: Callable[[], Awaitable[None]]) -> None:
    try:
        await refill()
        retry.pause = 0
    except (HutchError, OSError) as error:
        log.warning("cannot refill a pool", error=str(error))
        retry.failed()
