"""What one machine may use of the host: its cgroup's limits and its disk's."""

import contextlib
from collections.abc import Callable

from ..host.cgroups import MEMORY_HEADROOM, open_cgroup
from ..host.config import Limits
from ..host.disks import Quota
from .manifest import Manifest


class Allotment:
    def __init__(self, manifest: Manifest, host_tasks: Callable[[int], int], disk_used: Callable[[], int]) -> None:
        self.cgroup = open_cgroup(manifest.cgroup_version, manifest.cgroup)
        self.limits = manifest.limits
        self.memory_lifted = False
        self._manifest, self._host_tasks, self._disk_used = manifest, host_tasks, disk_used
        self._quota: Quota | None = None

    @property
    def memory_ceiling(self) -> int:
        return self.limits.memory + self._manifest.allowance

    def create(self) -> None:
        self.cgroup.create()
        self.cgroup.limit_cpu(self.limits.cpus)
        self.cgroup.limit_memory(self.memory_ceiling)
        self.cgroup.limit_tasks(self._host_tasks(self.limits.processes))

    def attach_disk(self) -> None:
        self._quota = Quota(str(self._manifest.disk_device), self._manifest.disk_blocks)

    def apply(self, limits: Limits) -> None:
        before, self.limits = self.limits, limits
        if limits.cpus != before.cpus:
            self.cgroup.limit_cpu(limits.cpus)
        if limits.memory != before.memory and not self.memory_lifted:
            self.cgroup.limit_memory(self.memory_ceiling)
        if limits.processes != before.processes:
            self.cgroup.limit_tasks(self._host_tasks(limits.processes))
        if limits.disk != before.disk:
            self.limit_disk(limits.disk)

    def limit_disk(self, size: int) -> None:
        if self._quota:
            self._quota.set(size)

    def freeze_disk(self, frozen: bool) -> None:
        """A frozen disk is full: the guest can read and remove files, but not take more of the host's space."""
        with contextlib.suppress(OSError):  # The disk has gone with the machine.
            self.limit_disk(0 if frozen else self.limits.disk)

    async def disk_room(self) -> int:
        return self.limits.disk - self._disk_used()

    async def settled(self) -> None:
        """Returns when the disk's limit holds."""

    def lift(self) -> None:
        """For the runtime to save or load in, while the guest stands still."""
        self.memory_lifted = True
        self.cgroup.limit_memory(2 * self.memory_ceiling + MEMORY_HEADROOM)
        self.cgroup.limit_cpu(None)

    def heap(self) -> int:
        """The runtime's own memory, without what it has kept from saving or loading."""
        return max(self._manifest.heap, self.cgroup.anonymous_memory() - self._manifest.allowance)

    def lower(self, heap: int) -> None:
        """Memory is left to the guard, since taking it back may mean waiting for the disk.

        The runtime is slow to return what it has just used, and no process of the guest's should die for that.
        """
        self.cgroup.limit_cpu(self.limits.cpus)
        self._manifest.heap, grown = heap, self.cgroup.anonymous_memory() - heap
        self._manifest.allowance = min(max(grown, 0), self.limits.memory + MEMORY_HEADROOM)

    def close(self) -> None:
        if self._quota:
            self._quota.close()
        self._quota = None
