"""What a daemon does with the machines and records that an earlier one left."""

import asyncio
import shutil
import time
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
        self._workshop, self._lifecycle, self._pools, self._background = (workshop, lifecycle, pools, background)

    async def run(self, records: list[SandboxRecord]) -> None:
        """`records` are this node's sandboxes that are not destroyed."""
        machines = {}
        for directory in self._workshop.directory.iterdir():
            if machine := Machine.reopen(self._workshop, directory):
                machines[machine.id] = machine
            else:
                shutil.rmtree(directory)
        for record in records:
            running = record.info.state == "running"
            await self._lifecycle.adopt(record, machines.pop(record.machine, None) if running else None)
        await asyncio.gather(*(self._reclaim(machine) for machine in machines.values()))

    async def _reclaim(self, machine: Machine) -> None:
        if machine.alive:
            if not machine.unused:
                self._background.start(self._keep_for_a_day(machine))
                return
            if await self._fit_for_pool(machine) and self._pools.offer(machine):
                return
        try:
            await machine.destroy()
        except (HutchError, OSError) as error:
            log.error("cannot reclaim a machine", machine=machine.id, error=str(error))

    async def _fit_for_pool(self, machine: Machine) -> bool:
        manifest = machine.manifest
        try:
            # One that was claimed just before the crash has another key by now, and does not answer.
            await machine.channel.call("ping", {}, NoneType, seconds=_CHECK_SECONDS)
            return manifest.edition == self._workshop.edition(manifest.image)
        except (HutchError, OSError):
            return False

    async def _keep_for_a_day(self, machine: Machine) -> None:
        """It may hold somebody's work, and its record may come back from a backup."""
        if not (found := machine.directory / "orphaned").exists():
            found.touch()
        log.warning("a live machine has no record; keeping it for a day", machine=machine.id)
        self.orphans.add(machine)
        await asyncio.sleep(found.stat().st_mtime + ORPHAN_SECONDS - time.time())
        self.orphans.remove(machine)
        self._background.start(machine.destroy(), must_finish=True)
