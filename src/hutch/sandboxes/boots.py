"""Starts machines, a few at a time and only while the host has room."""

import asyncio
import contextlib
import math
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

from ..host.circuit import Circuit
from ..models.errors import HostError, HostFullError, UnavailableError
from ..runtimes.interface import TooSlow
from ..telemetry.logs import log
from ..telemetry.metrics import ERRORS
from .access import Access
from .background import Background
from .capacity import Capacity
from .channel import CALL_SECONDS
from .machine import Machine
from .origin import Origin
from .rehearsal import rehearse
from .spares import Spares
from .templates import Templates
from .workshop import Workshop

# Makes a machine somebody's, with so many seconds for its agent to answer. A HostError says that the machine is bad.
Bind = Callable[[Machine, float], Awaitable[None]]
_QUEUE_SECONDS = 60
_RESTORE_ATTEMPTS = 3


class Boots:
    def __init__(
        self, workshop: Workshop, capacity: Capacity, spares: Spares, access: Access, background: Background
    ) -> None:
        self.templates, self._access = Templates(workshop.templates, capacity, self._boot_a_template), access
        self.restores = self.fallbacks = 0
        self.scratch_machines: set[Machine] = set()
        self._workshop, self._capacity, self._spares, self._background = workshop, capacity, spares, background
        self._turns = asyncio.Semaphore(2 * len(os.sched_getaffinity(0)))
        self._last_start, self._settings = 0.0, (settings := workshop.runtimes.settings)
        self._circuits = defaultdict[str, Circuit](lambda: Circuit(settings.circuit_failures, settings.circuit_wait))

    async def start(self, project: str, origin: Origin, bind: Bind, background: bool = False) -> Machine:
        """Must not be cancelled. If a spare or a restore fails, it falls back on a machine made from nothing."""
        self._workshop.runtimes.check_allowed(origin.recipe, self._capacity.memory)
        async with origin.opened(), self.templates.standing_in(project, origin) as actual:
            return await self._start(project, actual, bind, background)

    async def _boot_a_template(self, project: str, origin: Origin) -> Machine:
        """Never in the background, since a create may come to wait for it."""
        return await self._start(project, origin, partial(rehearse, self._access.for_agent()), False)

    async def _start(self, project: str, origin: Origin, bind: Bind, background: bool) -> Machine:
        guest = origin.guest
        inherited = guest.bound if guest else []
        wants_spare, failures = bool(origin.edition) and not background and not inherited, 0
        while True:
            self._refuse_while_it_hangs(circuit := self._circuits[origin.recipe.kind])
            async with self._turn(origin):
                spare = self._spares.take(origin.recipe) if wants_spare and not failures else None
                self.restores += bool(guest) and not failures
                try:
                    machine = spare or Machine.new(self._workshop, origin.recipe, inherited)
                    await machine.start(project, origin, background)
                    circuit.succeeded()
                    return await bind_or_destroy(machine, bind, CALL_SECONDS)
                except HostError as error:
                    failures += 1
                    ERRORS.labels("runtime", "start", type(error.__cause__ or error).__name__).inc()
                    if isinstance(error.__cause__, TooSlow) and not guest:  # A restore may be its snapshot's fault.
                        circuit.failed()
                    if isinstance(error.__cause__, TooSlow) or not (spare or (guest and failures < _RESTORE_ATTEMPTS)):
                        raise
                    log.warning("a machine did not start; trying again", error=str(error)[:2000])
            self.fallbacks += bool(guest) and failures == 1
            # gVisor cannot restore a UDP socket without its address, and the agent does not see them all.
            inherited = guest.addresses if guest and not origin.recipe.shape else []

    @contextlib.asynccontextmanager
    async def scratch(self, project: str, origin: Origin, bind: Bind) -> AsyncIterator[Machine]:
        """A machine for the daemon's own work, which has no record and ends with the block or with the daemon."""
        await self._capacity.admit()
        starting = self._background.start(self.start(project, origin, bind), must_finish=True)

        async def clear_away() -> None:
            try:
                await asyncio.wait([starting])
                if not starting.exception():
                    self.scratch_machines.discard(starting.result())
                    await starting.result().destroy()
            finally:
                self._capacity.release()

        try:
            self.scratch_machines.add(machine := await asyncio.shield(starting))
            yield machine
        finally:
            await self._background.finish(clear_away())

    def hanging(self) -> list[str]:
        """The runtimes whose circuits are open."""
        return [name for name, circuit in self._circuits.items() if circuit.holding]

    def _refuse_while_it_hangs(self, circuit: Circuit) -> None:
        if circuit.holding:
            error = UnavailableError("The runtime keeps timing out, so no sandbox is started. Run `hutch doctor`.")
            error.retry_after = math.ceil(self._settings.circuit_wait)
            raise error
        circuit.let_through()

    @contextlib.asynccontextmanager
    async def _turn(self, origin: Origin) -> AsyncIterator[None]:
        # A microVM only maps its memory, from a file that may have to be made.
        memory = origin.guest.held if origin.guest and not origin.recipe.shape else 0
        size = origin.snapshot.size if origin.snapshot and origin.guest else 0
        # A large restore ahead of it takes longer than a boot.
        while not await self._take_turn():
            if asyncio.get_running_loop().time() - self._last_start > _QUEUE_SECONDS:
                raise HostFullError("The host is busy starting other sandboxes. Try again later.")
        try:
            with self._capacity.promising(memory, max(size - memory, 0)):
                yield
        finally:
            self._turns.release()

    async def _take_turn(self) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._turns.acquire(), _QUEUE_SECONDS)
            self._last_start = asyncio.get_running_loop().time()
            return True
        return False


async def bind_or_destroy(machine: Machine, bind: Bind, seconds: float) -> Machine:
    try:
        await bind(machine, seconds)
    except Exception:
        await machine.destroy()
        raise
    return machine
