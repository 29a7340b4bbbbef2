"""The runtimes that this daemon has got ready. Any but the default is installed when it is first asked for."""

import asyncio
import os
from collections import defaultdict
from collections.abc import Callable
from math import ceil

from ..host.cache import Cache
from ..host.config import Config, Limits
from ..host.parts import Parts
from ..images.catalog import Settings
from ..models.errors import ConflictError
from ..models.fields import RuntimeName
from ..models.units import format_size
from ..runtimes.catalog import Installed, has_own_kernel, install, open_runtime
from ..runtimes.interface import Runtime, Shape
from ..runtimes.microvm.memory import ram_for
from .origin import Recipe

_MOST_PROCESSORS = 32


class Runtimes:
    def __init__(self, default: Installed, cache: Cache, config: Config, parts: Parts) -> None:
        self.default, self.settings = default, config.runtimes
        self._cache, self._config, self._parts = cache, config, parts
        self._ready: dict[str, Installed] = {default.name: self._adopt(default)}
        self._installing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @property
    def parts_in_use(self) -> set[str]:
        return {installed.key for installed in self._ready.values()}

    async def ready(self, name: RuntimeName) -> Installed:
        """Raises, with the reason, if it cannot work here."""
        async with self._installing[name]:
            if name not in self._ready:
                installed = await asyncio.to_thread(install, name, self._cache, self._config)
                with self._parts.holding(installed.key):
                    self._ready[name] = await asyncio.to_thread(self._adopt, installed)
        return self._ready[name]

    def recipe(self, installed: Installed, rootfs: str, settings: Settings, limits: Limits) -> Recipe:
        # On a busy host, emulated processors spend their time waiting for each other, and may hang a boot.
        most = 1 if installed.emulated else min(len(os.sched_getaffinity(0)), _MOST_PROCESSORS)
        processors = min(ceil(limits.cpus), most)
        return Recipe(
            rootfs=rootfs,
            kind=installed.name,
            runtime=installed.key,
            build=installed.build,
            emulated=bool(installed.emulated),
            shape=Shape(processors, limits.memory, limits.disk) if has_own_kernel(installed.name) else None,
            settings=settings,
        )

    def check_allowed(self, recipe: Recipe, memory: Callable[[], tuple[int, int]]) -> None:
        if recipe.emulated and not self._config.runtimes.emulation:
            raise ConflictError("The sandbox was saved under emulation, and `emulation` is off under [runtimes].")
        if recipe.shape and ram_for(recipe.shape.memory) > (host := memory()[0]):
            wanted = f"A microVM with {format_size(recipe.shape.memory)} of memory"
            raise ConflictError(f"{wanted} would be larger than this host, which has {format_size(host)}.")

    def if_ready(self, name: str) -> Installed:
        """Otherwise the default."""
        return self._ready.get(name, self.default)

    def of(self, recipe: Recipe) -> Runtime:
        program = self._parts[recipe.runtime]
        return open_runtime(recipe.kind, program, recipe.build, recipe.emulated, self._config.runtimes)

    def _adopt(self, installed: Installed) -> Installed:
        self._parts.adopt(installed.key, installed.program, immutable=has_own_kernel(installed.name))
        return installed
