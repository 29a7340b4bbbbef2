"""Where a machine differs if its guest has a kernel of its own, which holds its commands to their limits.

Root inside can lift those. The host's are then the size of the guest's memory and of its disk.
"""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Callable
from types import NoneType

from ..models.errors import HutchError, UnavailableError
from ..runtimes.interface import TooSlow
from ..runtimes.microvm.memory import ram_for
from ..runtimes.microvm.volumes import servers
from .allotment import Allotment
from .channel import CALL_SECONDS, Arguments, Channel
from .console import Console
from .manifest import Manifest
from .memory import MemoryGuard, Victim
from .origin import Guest

# For the VMM, an emulator's translations and the servers of volumes.
_OVERHEAD = 512 << 20
_WAKE_SECONDS = 30


def clock(manifest: Manifest) -> Arguments:
    """For the calls that thaw a guest, if it keeps its own time."""
    return {"now": time.time_ns()} if manifest.recipe.shape else {}


async def wake(channel: Channel, manifest: Manifest, guest: Guest | None) -> None:
    """The first call on a guest that has been booted or restored."""
    volumes = manifest.recipe.volumes
    new = [
        (p, volumes[p].read_only, *at) for p, at in servers(list(volumes)).items() if not (guest and p in guest.volumes)
    ]
    arguments = {"now": time.time_ns(), "seed": secrets.token_hex(32), "disk": manifest.limits.disk, "volumes": new}
    try:
        await channel.call("wake", arguments, NoneType, seconds=_WAKE_SECONDS)
    except UnavailableError as error:
        if isinstance(error.__cause__, TimeoutError):
            raise TooSlow(f"its agent did not answer within {_WAKE_SECONDS} s") from None
        raise


async def write_out(channel: Channel, manifest: Manifest) -> None:
    """Before a guest is ended, whose kernel may still hold what belongs on a volume."""
    if manifest.recipe.shape and not all(volume.read_only for volume in manifest.recipe.volumes.values()):
        with contextlib.suppress(HutchError):
            await channel.call("write_out", {}, NoneType, urgent=True)


class MicroVmAllotment(Allotment):
    """`disk_used` is of the host's disk. The machine is stopped if that grows though the disk is frozen."""

    def __init__(
        self,
        manifest: Manifest,
        host_tasks: Callable[[int], int],
        disk_used: Callable[[], int],
        channel: Channel,
        stop_for: Callable[[str], None],
    ) -> None:
        super().__init__(manifest, host_tasks, disk_used)
        self._channel, self._stop_for = channel, stop_for
        self._disk_limit = self.limits.disk
        self._telling: asyncio.Task[None] | None = None
        self._most_while_frozen: int | None = None

    @property
    def memory_ceiling(self) -> int:
        return ram_for(self.limits.memory) + _OVERHEAD

    def attach_disk(self) -> None:
        self._disk_limit = -1  # An earlier daemon may have left it frozen.

    def limit_disk(self, size: int) -> None:
        if size != self._disk_limit:
            self._disk_limit, self._telling = size, asyncio.create_task(self._tell(size, self._telling))

    def freeze_disk(self, frozen: bool) -> None:
        super().freeze_disk(frozen)
        if not frozen:
            self._most_while_frozen = None
        elif self._most_while_frozen is None:  # What it had already written may still be in its memory.
            self._most_while_frozen = self._disk_used() + ram_for(self.limits.memory)
        elif self._disk_used() > self._most_while_frozen:
            self._stop_for("it went on writing, past its limit, while the host's disk was nearly full")

    async def disk_room(self) -> int:
        """Its disk's file lacks what is still in its cache, and may keep what it deleted."""
        return await self._channel.call("disk_room", {}, int, urgent=True)

    async def settled(self) -> None:
        if self._telling:
            await asyncio.wait([self._telling], timeout=CALL_SECONDS)

    def heap(self) -> int:
        return 0

    def lower(self, heap: int) -> None:
        self.cgroup.limit_cpu(self.limits.cpus)
        self.cgroup.limit_memory(self.memory_ceiling)
        self.memory_lifted = False

    async def _tell(self, size: int, earlier: asyncio.Task[None] | None) -> None:
        if earlier:
            await asyncio.wait([earlier])
        while size == self._disk_limit:
            try:
                return await self._channel.call("limit_disk", {"size": size}, NoneType, urgent=True)
            except HutchError as error:
                if not isinstance(error.__cause__, TimeoutError):  # A busy guest must not be left with a full disk.
                    self._disk_limit = -1
        return None


class MicroVmMemory(MemoryGuard):
    """The guest's kernel does the killing, and says so on the console."""

    def __init__(self, allotment: Allotment, channel: Channel, console: Console) -> None:
        super().__init__(allotment, channel)
        self._console = console

    async def _run(self) -> None:
        if self._allotment.memory_lifted:
            self._allotment.lower(0)
        while True:
            await self._console.news()
            with contextlib.suppress(HutchError):
                self._report(await self._channel.call("victims", {}, list[Victim], urgent=True))
