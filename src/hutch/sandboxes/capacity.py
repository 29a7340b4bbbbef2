"""Whether the host has room for another sandbox, by what is in use rather than by the sum of limits."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from ..host import config
from ..models.errors import HostFullError
from ..models.units import format_size
from .workshop import Workshop

# What a machine that is still booting will come to use.
_BOOT_MEMORY = 32 << 20
_RECHECK_SECONDS = 0.25
_MAX_QUEUED = 1000


class Capacity:
    """As a `last_resort`, a save may take half of the disk's reserve, and the memory's."""

    def __init__(self, workshop: Workshop, settings: config.Capacity) -> None:
        self.sandboxes, self.last_resort = 0, False
        self._promised_memory = self._promised_disk = 0
        self._workshop, self._settings = workshop, settings
        self._queue = asyncio.Lock()
        self.queued = 0
        self._freed = asyncio.Event()

    def memory(self) -> tuple[int, int]:
        """The total and what is available: of the host, or of a cgroup above the daemon if that has less."""
        total, available = re.findall(rb"Mem(?:Total|Available): +(\d+)", Path("/proc/meminfo").read_bytes())
        host = int(total) << 10, int(available) << 10
        return min([host, *self._workshop.cgroups.memory_room()], key=lambda room: room[1])

    def memory_reserve(self, total: int) -> int:
        return min(1 << 30, total // 20) if self._settings.memory_reserve is None else self._settings.memory_reserve

    def headroom(self) -> int:
        """How many more idle sandboxes there is room for."""
        total, available = self.memory()
        by_memory = (available - self.memory_reserve(total)) // _BOOT_MEMORY
        return 0 if self.why_full() else min(self._settings.max_sandboxes - self.sandboxes, by_memory)

    def disk_available(self) -> int:
        status = os.statvfs(self._workshop.directory)
        return status.f_bavail * status.f_frsize

    def disk_spare(self) -> int:
        return self.disk_available() - self._settings.disk_reserve

    def shortage(self, memory: int = 0, disk: int = 0) -> str | None:
        """What there is too little of for one more machine, which starts with that much in use."""
        total, available = self.memory()
        if available - self._promised_memory - _BOOT_MEMORY - memory < (reserve := self.memory_reserve(total)):
            return _too_little("memory", available, reserve, memory)
        return self._disk_shortage(disk)

    @contextlib.contextmanager
    def promising(self, memory: int, disk: int) -> Iterator[None]:
        """For as long as a machine is starting, since what it will use does not show yet."""
        if why := self.shortage(memory, disk):
            raise HostFullError(f"The host is full: {why}. Destroy a sandbox, or try again later.")
        self._promised_memory += _BOOT_MEMORY + memory
        try:
            with self.promising_disk(disk):
                yield
        finally:
            self._promised_memory -= _BOOT_MEMORY + memory

    def promising_to_save(self, memory: int, disk: int) -> contextlib.AbstractContextManager[None]:
        """A save that needs no memory is a way to free some, so it is not refused for the lack of it."""
        if self.last_resort:
            return self.promising_disk(disk - self._settings.disk_reserve // 2)
        return self.promising(memory, disk) if memory and not self._disk_shortage(disk) else self.promising_disk(disk)

    @contextlib.contextmanager
    def promising_disk(self, size: int) -> Iterator[None]:
        if why := self._disk_shortage(size):
            raise HostFullError(f"The host is full: {why}. Free some with `hutch snapshot rm` or `hutch gc`.")
        self._promised_disk += max(size, 0)
        try:
            yield
        finally:
            self._promised_disk -= max(size, 0)

    def why_full(self) -> str | None:
        if self.sandboxes >= self._settings.max_sandboxes:
            return f"it is at its limit of {self._settings.max_sandboxes} sandboxes"
        return self.shortage()

    async def admit(self) -> None:
        """Takes a place, to be given back with `release`. Callers wait their turn, briefly."""
        if self.queued or self.why_full():
            await self._wait_for_room()
        self.sandboxes += 1

    def release(self) -> None:
        self.sandboxes -= 1
        self._freed.set()

    def _disk_shortage(self, size: int) -> str | None:
        if self.disk_spare() - self._promised_disk < size:
            return _too_little("disk", self.disk_available(), self._settings.disk_reserve, size)
        return None

    async def _wait_for_room(self) -> None:
        deadline = time.monotonic() + self._settings.queue_timeout
        if self.queued >= _MAX_QUEUED:
            raise HostFullError(f"The host is full, and {_MAX_QUEUED} requests are already waiting for room.")
        self.queued += 1
        try:
            async with self._queue:
                while why := self.why_full():
                    if (left := deadline - time.monotonic()) <= 0:
                        raise HostFullError(f"The host is full: {why}. Destroy a sandbox, or try again later.")
                    self._freed.clear()
                    # Memory and disk come free without any event.
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self._freed.wait(), min(left, _RECHECK_SECONDS))
        finally:
            self.queued -= 1


def _too_little(what: str, free: int, reserve: int, needed: int) -> str:
    need = f", this needs {format_size(needed)}" if needed else ""
    return f"{format_size(free)} of {what} is free{need}, and {format_size(reserve)} is kept in reserve"
