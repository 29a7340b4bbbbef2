"""Machines whose runtime is up but has no guest yet. Starting from one saves a good third of the time of a restore."""

import asyncio
from collections.abc import Container

from ..telemetry.logs import log
from .background import Background
from .machine import Machine
from .origin import Recipe
from .workshop import Workshop


class Spares:
    """A spare is tied to a root file system and a runtime, so they are kept for the pair that was last wanted."""

    def __init__(self, workshop: Workshop, background: Background, size: int, recipe: Recipe) -> None:
        self.ready: list[Machine] = []
        self.size, self.recipe, self.held = size, recipe, False
        self._workshop, self._background = workshop, background
        self._preparing = 0

    @property
    def short(self) -> bool:
        wanted = 0 if self.held or self.recipe.shape else self.size
        return sum(map(self._fits, self.ready)) + self._preparing < wanted

    def take(self, recipe: Recipe) -> Machine | None:
        if recipe.shape:  # A microVM has its template instead.
            return None
        self.recipe = recipe
        if machine := next(filter(self._fits, self.ready), None):
            self._remove(machine)
        return machine

    async def add(self) -> None:
        self._preparing += 1
        try:
            await (machine := Machine.new(self._workshop, self.recipe)).prepare()
        finally:
            self._preparing -= 1

        def died(how: str) -> None:
            log.warning("a spare died", machine=machine.id, how=how)
            self._discard(machine)

        self.ready.append(machine)
        if not self._fits(machine):  # Its parts may have been collected meanwhile.
            return await self._discard(machine)
        machine.when_it_exits(died)
        return await self.trim(0 if self.held else self.size)

    async def trim(self, size: int) -> None:
        surplus = sorted(self.ready, key=self._fits)[: max(len(self.ready) - size, 0)]
        await asyncio.shield(asyncio.gather(*map(self._discard, surplus)))

    async def keep_only(self, parts: Container[str], otherwise: Recipe) -> None:
        """No spare is a reason to keep a part."""
        if not _made_of(self.recipe, parts):
            self.recipe = otherwise
        stale = [machine for machine in self.ready if not _made_of(machine.manifest.recipe, parts)]
        await asyncio.shield(asyncio.gather(*map(self._discard, stale)))

    def _fits(self, machine: Machine) -> bool:
        has = machine.manifest.recipe
        return (has.rootfs, has.runtime) == (self.recipe.rootfs, self.recipe.runtime)

    def _remove(self, machine: Machine) -> None:
        self.ready.remove(machine)
        machine.when_it_exits(None)

    def _discard(self, machine: Machine) -> asyncio.Task[None]:
        self._remove(machine)
        return self._background.start(machine.destroy(), must_finish=True)


def _made_of(recipe: Recipe, parts: Container[str]) -> bool:
    return recipe.rootfs in parts and recipe.runtime in parts
