"""The agent's part on gVisor, which sees to the clock, and to stopping processes for a save, by itself."""

import os
import resource

from . import libc, system
from .family import Family
from .kernel import Kernel

_PR_CAPBSET_DROP = 24
# Either of these would exempt a process from the process limit.
_CAP_SYS_ADMIN, _CAP_SYS_RESOURCE = 21, 24
_GROUPS, _MEMINFO = f"{system.RUN}/private/groups", f"{system.RUN}/private/meminfo"


class _Family(Family):
    def enter(self) -> None:
        fd = os.open(f"{self._path}/tasks", os.O_WRONLY)
        try:
            os.write(fd, b"0")
        finally:
            os.close(fd)


class Gvisor(Kernel):
    def __init__(self) -> None:
        for capability in (_CAP_SYS_ADMIN, _CAP_SYS_RESOURCE):
            libc.call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
        os.mkdir(_GROUPS, 0o700)
        system.mount("cgroup", _GROUPS, "cgroup", system.NOSUID_NODEV, "job")
        system.cover("/proc/meminfo", _MEMINFO)

    def family(self, name: int | str) -> Family:
        return _Family(f"{_GROUPS}/{name}")

    def limit(self, memory: int, processes: int) -> None:
        # Programs size their heaps by this, and gVisor's own copy describes the host.
        sizes = dict.fromkeys(("MemTotal", "MemFree", "MemAvailable"), memory >> 10)
        sizes |= dict.fromkeys(("Buffers", "Cached", "SwapTotal", "SwapFree"), 0)
        system.write_file(_MEMINFO, "".join(f"{name + ':':<16}{size:>8} kB\n" for name, size in sizes.items()))
        resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))

    def fuse_source(self) -> tuple[str, str]:
        return "bucket", "fuse"

    def freeze(self) -> None:
        pass

    def thaw(self, now: int) -> None:
        pass

    def was_moved(self, directory: str) -> bool:
        return False  # Its overlay copies them.
