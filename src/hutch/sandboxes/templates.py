"""A microVM is not booted but restored, from a save of the first one like it, taken when its agent had answered."""

import asyncio
import errno
import secrets
import shutil
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from ..host.cache import content_key
from ..models.errors import HostError, HostFullError, HutchError, disk_full
from ..runtimes.microvm.memory import stack_layers
from .capacity import Capacity
from .channel import Channel
from .freeze import Freeze
from .machine import Machine
from .origin import Guest, Origin, Recipe

_MOST, _IDLE_SECONDS = 16, 86400


@dataclass
class _Template:
    recipe: Recipe
    state: Path
    guest: Guest
    users: int = 0
    used_at: float = field(default_factory=time.monotonic)

    async def remove_if_unused(self) -> None:
        if not self.users:
            await asyncio.to_thread(shutil.rmtree, self.state, ignore_errors=True)


class Templates:
    """They last for as long as the daemon, so none can be stale, and none needs to be flushed or checked.

    Projects share none, since pages that guests share can tell one what another has read.
    """

    def __init__(self, directory: Path, capacity: Capacity, boot: Callable[[str, Origin], Awaitable[Machine]]) -> None:
        self._directory, self._capacity, self._boot = directory, capacity, boot
        self._all: dict[str, _Template] = {}
        self._making: dict[str, asyncio.Task[None]] = {}
        self.clear()

    def clear(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    @asynccontextmanager
    async def standing_in(self, project: str, origin: Origin) -> AsyncIterator[Origin]:
        """`origin`, but from a template if it would be a microVM's boot. One that fails is not used again."""
        if origin.guest or not origin.recipe.shape or not (origin.edition or origin.recipe.volumes):
            yield origin
            return
        recipe = origin.recipe.model_copy(update={"volumes": {}})
        key = content_key(project, recipe.model_dump_json())
        while not (template := self._all.get(key)):
            if key not in self._making:  # All who wait for it share its failure too, rather than each time out in turn.
                self._making[key] = asyncio.create_task(self._make(key, project, Origin(origin.image, recipe, "")))
                self._making[key].add_done_callback(lambda _: self._making.pop(key))
            await self._making[key]
        template.users += 1
        try:
            yield replace(origin, state=template.state, guest=template.guest)
        except HostError:
            if self._all.get(key) is template and not origin.recipe.volumes:
                del self._all[key]
            raise
        finally:
            template.users, template.used_at = template.users - 1, time.monotonic()
            if self._all.get(key) is not template:
                await template.remove_if_unused()

    def stale(self, images: Container[str] | None) -> list[Path]:
        """All but those of these root file systems that were used last."""
        newest = sorted(self._all.values(), key=lambda each: -each.used_at)
        return [
            each.state
            for place, each in enumerate(newest)
            if place >= _MOST
            or time.monotonic() - each.used_at > _IDLE_SECONDS
            or (images is not None and each.recipe.rootfs not in images)
        ]

    async def keep_only(self, images: Container[str] | None = None) -> None:
        """Machines have their own links to what they need."""
        stale = self.stale(images)
        for each in [self._all.pop(key) for key, each in list(self._all.items()) if each.state in stale]:
            await each.remove_if_unused()

    async def _make(self, key: str, project: str, origin: Origin) -> None:
        await self.keep_only()
        machine, state = await self._boot(project, origin), self._directory / secrets.token_hex(6)
        try:
            state.mkdir(mode=0o700, parents=True)
            freeze = Freeze(machine, Channel(machine.port))
            with self._capacity.promising_to_save(freeze.memory, 2 * freeze.size):
                guest = await freeze.save(state, gently=False)
                machine.kill()
                await asyncio.to_thread(stack_layers, state)
        except (OSError, HutchError) as error:
            shutil.rmtree(state, ignore_errors=True)
            if isinstance(error, HostFullError):
                raise
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise disk_full() from error
            raise HostError(f"The sandbox did not start: {error}\n{machine.read_console()}".strip()) from error
        finally:
            await machine.destroy()
        self._all[key] = _Template(origin.recipe, state, guest)
