"""How short the host is of storage and memory, and which new work that turns away."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from ..host.config import Config
from ..host.durable import write_durably
from ..models.errors import HostFullError
from ..models.health import Level
from ..models.units import format_size
from .capacity import Capacity

LEVELS: tuple[Level, ...] = get_args(Level)
NORMAL, WARNING, DEGRADED, CRITICAL, EMERGENCY = range(len(LEVELS))


@dataclass(frozen=True)
class Shortage:
    level: int
    reason: str


class Pressure:
    """A node that is `drained` stays so through restarts, as maintenance may take a few."""

    def __init__(self, capacity: Capacity, config: Config, drain_marker: Path) -> None:
        self._capacity, self._settings, self._reserve = capacity, config.pressure, config.capacity.disk_reserve
        self._marker, self.drained = drain_marker, drain_marker.exists()

    def drain(self, drained: bool) -> None:
        write_durably(self._marker, "") if drained else self._marker.unlink(missing_ok=True)
        self.drained = drained

    def storage(self) -> Shortage:
        status, settings = os.statvfs(self._marker.parent), self._settings
        free, share = status.f_bavail * status.f_frsize, used_share(status)
        steps = enumerate([settings.warning, settings.degraded, settings.critical], WARNING)
        level = max((level for level, step in steps if share > step.storage and free < step.free), default=NORMAL)
        if level == CRITICAL and free < 2 * self._reserve:
            level = EMERGENCY
        return Shortage(level, f"storage is {share:.0%} full, with {format_size(free)} free")

    def memory(self) -> Shortage:
        (total, available), settings = self._capacity.memory(), self._settings
        steps = {
            WARNING: min(2 << 30, total // 10) if settings.warning_memory is None else settings.warning_memory,
            CRITICAL: self._capacity.memory_reserve(total),
            EMERGENCY: min(256 << 20, total // 80) if settings.emergency_memory is None else settings.emergency_memory,
        }
        level = max((level for level, least in steps.items() if available < least), default=NORMAL)
        return Shortage(level, f"{format_size(available)} of memory is free")

    def worst(self) -> Shortage:
        return max(self.storage(), self.memory(), key=lambda shortage: shortage.level)

    def why_closed(self, disk: int = 0, with_memory: bool = True) -> str | None:
        """To new work that asks for so much `disk`."""
        if self.drained:
            return "The host is drained for maintenance"
        storage = self.storage()
        for shortage in (storage, *([self.memory()] if with_memory else [])):
            if shortage.level >= CRITICAL:
                return f"The host is full: {shortage.reason}"
        if storage.level == DEGRADED and disk > self._settings.large_disk:
            return f"The host gives no disk over {format_size(self._settings.large_disk)} while {storage.reason}"
        return None

    def check(self, disk: int = 0, with_memory: bool = True) -> None:
        if why := self.why_closed(disk, with_memory):
            raise HostFullError(f"{why}. Try again later.")


def used_inodes(status: os.statvfs_result) -> float:
    return 1 - status.f_favail / status.f_files if status.f_files else 0


def used_share(status: os.statvfs_result) -> float:
    """As `df` has it, which leaves out the blocks that are kept for root."""
    used = status.f_blocks - status.f_bfree
    return used / max(used + status.f_bavail, 1)
