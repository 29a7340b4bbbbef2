"""What a daemon does with the machines and records that an earlier one left."""

import asyncio
import contextlib
import shutil
import time
from collections.abc import Iterator
from types import NoneType

from ..models.errors import HutchError
from ..store.sandboxes import SandboxRecord
from ..telemetry.logs import log
from .background import Background
from .lifecycle import Lifecycle
from .machine import Machine
from .pools import Pools
from .workshop import Workshop

ORPHAN_SECONDS = 86400
_CHECK_SECONDS = 3


class Adoption:
    def __init__(self, workshop: Workshop, lifecycle: Lifecycle, pools: Pools, background: Background) -> None:
        self.orphans: set[Machine] = set()
        self.failures = 0
        self._workshop, self._lifecycle, self._pools, self._background = (workshop, lifecycle, pools, background)

    async def run(self, records: list[SandboxRecord]) -> None:
        """`records` are this node's sandboxes that are not destroyed."""
        machines = {}
        for directory in self._workshop.directory.iterdir():
            with self._carrying_on(directory.name):
                if machine := Machine.reopen(self._workshop, directory):
                    machines[machine.id] = machine
                else:
                    shutil.rmtree(directory)
        for record in records:
            running = record.info.state == "running"
            with self._carrying_on(record.machine):
                await self._lifecycle.adopt(record, machines.pop(record.machine, None) if running else None)
        await asyncio.gather(*(self._reclaim(machine) for machine in machines.values()))

    async def _reclaim(self, machine: Machine) -> None:
        if machine.alive:
            if not machine.unused and not machine.disposable:
                self.orphans.add(machine)
                self._background.start(self._keep_for_a_day(machine))
                return
            if machine.unused and await self._fit_for_pool(machine) and self._pools.offer(machine):
                return
        with self._carrying_on(machine.id):
            await machine.destroy()

    async def _fit_for_pool(self, machine: Machine) -> bool:
        if not self._pools.wants(machine):
            return False
        try:
            # One that was claimed just before the crash has another key by now, and does not answer.
            await machine.channel.call("ping", {}, NoneType, seconds=_CHECK_SECONDS)
        except HutchError:
            return False
        return True

    async def _keep_for_a_day(self, machine: Machine) -> None:
        """It may hold somebody's work, and its record may come back from a backup."""
        log.warning("a live machine has no record; keeping it, stopped, for a day", machine=machine.id)
        machine.doze()  # Nothing guards its memory or its disk.
        await asyncio.sleep(machine.orphaned_since() + ORPHAN_SECONDS - time.time())
        self.orphans.remove(machine)
        self._background.start(machine.destroy(), must_finish=True)

    @contextlib.contextmanager
    def _carrying_on(self, machine: str) -> Iterator[None]:
        """One machine's trouble must not keep the daemon from the others. It is left as it is."""
        try:
            yield
        except (HutchError, OSError, ValueError) as error:
            self.failures += 1
            log.error("cannot adopt or reclaim a machine", machine=machine, error=str(error))
