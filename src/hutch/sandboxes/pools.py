"""Where machines come from: a pool of ones that are already running and checked, or else a cold start."""

import asyncio
import contextlib
import os
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from ..guest.framing import Kind
from ..host.backoff import attempts
from ..models.errors import HostError, HostFullError, HutchError
from ..models.records import PoolInfo, ProcessInfo, SandboxInfo
from ..models.requests import StartProcess
from ..store import pools as stored
from ..store.database import Database
from ..telemetry.logs import log
from .background import Background
from .capacity import Capacity
from .channel import CALL_SECONDS, parse
from .machine import ClaimFailed, Machine
from .processes import start_arguments
from .workshop import Workshop

_CHECK_SECONDS = 3
_BOOT_QUEUE_SECONDS = 60
# A refill waits for this long a lull in creates, so that it does not slow their first commands.
_LULL_SECONDS = 0.05
_LONGEST_RETRY_SECONDS = 30
_FIRST_CALL_SECONDS, _TURN_SECONDS = 0.015, 0.04


@dataclass
class _Pool:
    size: int = 0
    ready: list[Machine] = field(default_factory=list)
    booting: int = 0
    hits: int = 0
    misses: int = 0
    error: str | None = None


class Pools:
    def __init__(self, workshop: Workshop, database: Database, capacity: Capacity, background: Background) -> None:
        self._workshop, self._database, self._capacity, self._background = (workshop, database, capacity, background)
        self._pools: defaultdict[tuple[str, str], _Pool] = defaultdict(_Pool)
        self._cores = len(os.sched_getaffinity(0))
        self._boots = asyncio.Semaphore(2 * self._cores)
        self._turns = asyncio.Semaphore(2 * self._cores)
        self._wanted = asyncio.Event()
        self._last_demand = 0.0

    async def load(self, defaults: dict[tuple[str, str], int]) -> None:
        for key, size in (defaults | await self._database.run(stored.sizes)).items():
            self._pools[key].size = size

    async def open(self) -> None:
        """Starts refilling, and waits a moment for a first member so that the very first create finds one."""
        for _ in range(max(self._cores // 2, 1)):
            self._background.start(self._refill())
        self._wanted.set()
        async for _ in attempts(2, longest=0.005):
            if all(pool.ready or pool.error or not pool.size for pool in self._pools.values()):
                return

    def describe(self, project: str) -> list[PoolInfo]:
        return [self._describe(*key) for key, pool in self._pools.items() if key[0] == project and pool.size]

    async def resize(self, project: str, image: str, size: int) -> PoolInfo:
        self._workshop.image(image)
        await self._database.run(stored.set_size, project, image, size)
        pool = self._pools[project, image]
        pool.size, pool.error = size, None
        self._wanted.set()
        await self._trim(pool)
        return self._describe(project, image)

    async def drain(self) -> None:
        """Empties the pools until the next start; their sizes stay on record."""
        for pool in self._pools.values():
            pool.size = 0
            await self._trim(pool)

    def members(self) -> list[Machine]:
        return [machine for pool in self._pools.values() for machine in pool.ready]

    def offer(self, machine: Machine) -> bool:
        """Adds a machine that was never used, if its pool has room."""
        pool = self._pools[machine.manifest.project, machine.manifest.image]
        if len(pool.ready) >= pool.size or not machine.alive:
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

    async def claim(self, info: SandboxInfo, bind: Callable[[Machine, float], Awaitable[None]]) -> Machine:
        """Finds a machine and has `bind` make it the sandbox's, with so many seconds for the agent to answer.

        That is also the check on a pool member: if it fails with a ClaimFailed, a cold start takes its place.
        """
        pool = self._pools[info.project, info.image]
        await self._turns.acquire()
        self._last_demand = time.monotonic()
        self._wanted.set()
        machine = _take(pool) if pool.ready else None
        self._background.start(self._end_turn(machine), must_finish=True)
        if machine:
            info.warm = True
            try:
                await _bind_or_destroy(machine, bind, _CHECK_SECONDS)
                pool.hits += 1
                return machine
            except ClaimFailed as error:
                log.warning("a pool member failed its check", error=str(error))
        info.warm = False
        pool.misses += 1
        machine = await self._boot(info.project, info.image, background=False)
        self._last_demand = time.monotonic()
        return await _bind_or_destroy(machine, bind, CALL_SECONDS)

    async def _end_turn(self, machine: Machine | None) -> None:
        """In a burst, a few members wake and run their first commands before the next few do.

        All at once they would only get in each other's way: gVisor spins while it waits.
        """
        with contextlib.suppress(TimeoutError):
            if machine:
                await asyncio.sleep(_FIRST_CALL_SECONDS)
                await asyncio.wait_for(machine.between_calls(), _TURN_SECONDS)
        self._turns.release()

    async def _boot(self, project: str, image: str, background: bool) -> Machine:
        try:
            await asyncio.wait_for(self._boots.acquire(), _BOOT_QUEUE_SECONDS)
        except TimeoutError:
            raise HostFullError("The host is busy starting other sandboxes. Try again later.") from None
        self._capacity.booting += 1
        try:
            if why := self._capacity.shortage():  # The boots ahead of this one took what it was admitted on.
                raise HostFullError(f"The host is full: {why}. Destroy a sandbox, or try again later.")
            return await Machine.boot(self._workshop, project, image, background)
        finally:
            self._capacity.booting -= 1
            self._boots.release()

    async def _refill(self) -> None:
        pause = 0.0
        while True:
            await self._wanted.wait()
            async for _ in attempts(1, first=_LULL_SECONDS):
                if time.monotonic() - self._last_demand >= _LULL_SECONDS:
                    break
            short = [key for key, pool in self._pools.items() if len(pool.ready) + pool.booting < pool.size]
            if not short:
                self._wanted.clear()
                continue
            key = min(short, key=lambda key: len(self._pools[key].ready))
            self._pools[key].booting += 1
            added = await asyncio.shield(self._background.start(self._add_member(*key), must_finish=True))
            pause = 0 if added else min(2 * pause or 0.5, _LONGEST_RETRY_SECONDS)
            await asyncio.sleep(pause)

    async def _add_member(self, project: str, image: str) -> bool:
        pool = self._pools[project, image]
        machine = None
        try:
            machine = await self._boot(project, image, background=True)
            await _rehearse(machine)
            pool.error = None
            if self.offer(machine):
                return True
        except (HutchError, OSError) as error:
            log.warning("cannot refill a pool", image=image, error=str(error))
            pool.error = str(error)
        finally:
            pool.booting -= 1
        if machine:
            self._discard(machine)
        return pool.error is None

    async def _trim(self, pool: _Pool) -> None:
        surplus = [self._discard(_take(pool)) for _ in range(len(pool.ready) - pool.size)]
        await asyncio.shield(asyncio.gather(*surplus))

    def _discard(self, machine: Machine) -> asyncio.Task[None]:
        return self._background.start(machine.destroy(), must_finish=True)

    def _describe(self, project: str, image: str) -> PoolInfo:
        pool = self._pools[project, image]
        return PoolInfo(image, pool.size, len(pool.ready), pool.hits, pool.misses, pool.error)


def _take(pool: _Pool) -> Machine:
    """There is no await in here, so no two callers can take the same one."""
    machine = pool.ready.pop(0)
    machine.when_it_exits(None)
    return machine


async def _bind_or_destroy(
    machine: Machine, bind: Callable[[Machine, float], Awaitable[None]], seconds: float
) -> Machine:
    try:
        await bind(machine, seconds)
    except Exception:
        await machine.destroy()
        raise
    return machine


async def _rehearse(machine: Machine) -> None:
    """Runs real commands. That checks the machine, and spares its owner the first-time costs of doing so."""
    await machine.rehearse_claim()
    for _ in range(2):
        arguments = start_arguments(StartProcess(id=secrets.token_hex(8), command=["/bin/true"]))
        frames = [payload async for _, payload in machine.channel.stream("exec", arguments, set(Kind))]
        if (code := parse(ProcessInfo, frames[-1]).exit_code) != 0:
            raise HostError(f"A command in a new sandbox ended with {code}.")
