"""One machine's cgroup, on either version of the interface."""

import contextlib
import errno
import os
import select
import signal
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from pathlib import Path

from ..models.errors import HostError
from .backoff import attempts
from .processes import HostProcess, readable

CONTROLLERS = ("cpu", "memory", "pids")
# How far over its limit a sandbox may go while the process at fault is found and killed.
MEMORY_HEADROOM = 256 << 20
_PERIOD = 100_000
_KILLED_AT_ONCE = 128


class Cgroup(ABC):
    def __init__(self, paths: dict[str, str]) -> None:
        """`paths` has the directory for each controller; on version 2 they are all the same."""
        self.paths = paths
        self._directories = [Path(path) for path in set(paths.values())]

    def create(self) -> None:
        for directory in self._directories:
            directory.mkdir()

    @abstractmethod
    def entrances(self) -> list[str]:
        """The files to which a single-threaded process writes 0 to join."""

    @abstractmethod
    def limit_cpu(self, cpus: float | None) -> None: ...

    @abstractmethod
    def set_background(self, background: bool) -> None:
        """In the background it gets a tenth of the CPU share of the other sandboxes."""

    @abstractmethod
    def limit_memory(self, size: int) -> None:
        """At the limit, processes stall rather than die. Raises OSError if more than this cannot be given up."""

    @abstractmethod
    def memory_held(self) -> int:
        """Memory in use that the kernel cannot reclaim: all but the page cache."""

    @abstractmethod
    def anonymous_memory(self) -> int:
        """Memory that is neither shared nor a file's: a runtime's own, since it keeps its guest's in a memfd."""

    @abstractmethod
    def unwritten(self) -> int:
        """What it has written to files that has yet to reach a disk."""

    @abstractmethod
    def memory_alarms(self) -> AsyncIterator[None]:
        """Yields whenever the cgroup may be stalled at its memory limit."""

    @abstractmethod
    def stalled(self, threshold: int) -> bool:
        """Whether the last alarm was more than page cache being evicted. `threshold` is just under the limit."""

    @abstractmethod
    def oom_kills(self) -> int:
        """How many of its processes the host's kernel has killed for memory."""

    def limit_tasks(self, count: int) -> None:
        self._write("pids.max", count)

    def tasks_refused(self) -> int:
        return self._counters("pids.events")["max"]

    async def remove(self) -> None:
        """Kills whatever is still in it."""
        async for _ in attempts(30):
            with contextlib.suppress(FileNotFoundError):
                self._kill_members()
            try:
                for directory in self._directories:
                    with contextlib.suppress(FileNotFoundError):
                        directory.rmdir()
                return
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
        raise HostError(f"The processes in {self.paths['pids']} did not end within 30 s of SIGKILL.")

    def _kill_members(self) -> None:
        with contextlib.ExitStack() as handles:
            processes = []
            for pid in self._members()[:_KILLED_AT_ONCE]:
                with contextlib.suppress(ProcessLookupError):
                    processes.append(handles.enter_context(contextlib.closing(HostProcess(pid))))
            members = set(self._members())  # Again, now that the handles pin which processes these are.
            for process in processes:
                if process.pid in members:
                    process.signal(signal.SIGKILL)

    def _members(self) -> list[int]:
        return [int(pid) for pid in Path(self.paths["pids"], "cgroup.procs").read_bytes().split()]

    def _file(self, name: str) -> str:
        return f"{self.paths[name.partition('.')[0]]}/{name}"

    def _write(self, name: str, value: object) -> None:
        write_setting(self._file(name), value)

    def _number(self, name: str) -> int:
        return int(Path(self._file(name)).read_bytes())

    def _counters(self, name: str) -> dict[str, int]:
        return read_counters(self._file(name))


class CgroupV1(Cgroup):
    def create(self) -> None:
        super().create()
        # The kernel's OOM killer would take the whole sandbox, or a process without a word of why.
        self._write("memory.oom_control", 1)
        self._write("memory.swappiness", 0)

    def entrances(self) -> list[str]:
        # Unlike cgroup.procs, `tasks` needs no lock that waits for an RCU grace period.
        return [f"{directory}/tasks" for directory in self._directories]

    def limit_cpu(self, cpus: float | None) -> None:
        try:
            self._write("cpu.cfs_quota_us", round(cpus * _PERIOD) if cpus else -1)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            self._write("cpu.cfs_quota_us", -1)  # Refused because a cgroup above has a lower quota, which holds.

    def set_background(self, background: bool) -> None:
        self._write("cpu.shares", 102 if background else 1024)

    def limit_memory(self, size: int) -> None:
        self._write("memory.limit_in_bytes", size)

    def memory_held(self) -> int:
        stat = self._counters("memory.stat")
        return self._number("memory.usage_in_bytes") - stat["active_file"] - stat["inactive_file"]

    def anonymous_memory(self) -> int:
        return self._counters("memory.stat")["rss"]

    def unwritten(self) -> int:
        return self._counters("memory.stat")["dirty"]

    async def memory_alarms(self) -> AsyncIterator[None]:
        alarm = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        try:
            # Registering raises the alarm at once if the cgroup is already stalled.
            with open(self._file("memory.oom_control")) as control:
                write_setting(f"{self.paths['memory']}/cgroup.event_control", f"{alarm} {control.fileno()}")
            while True:
                await readable(alarm)
                os.eventfd_read(alarm)
                yield
        finally:
            os.close(alarm)

    def stalled(self, threshold: int) -> bool:
        return True  # The alarm sounds only after reclaiming has failed.

    def oom_kills(self) -> int:
        return self._counters("memory.oom_control")["oom_kill"]


class CgroupV2(Cgroup):
    def create(self) -> None:
        super().create()
        with contextlib.suppress(FileNotFoundError):  # Absent when the kernel has no swap.
            self._write("memory.swap.max", 0)

    def entrances(self) -> list[str]:
        return [f"{self.paths['pids']}/cgroup.procs"]

    def limit_cpu(self, cpus: float | None) -> None:
        self._write("cpu.max", f"{round(cpus * _PERIOD) if cpus else 'max'} {_PERIOD}")

    def set_background(self, background: bool) -> None:
        self._write("cpu.weight", 10 if background else 100)

    def limit_memory(self, size: int) -> None:
        # Above memory.high the kernel slows processes by how far over they are in proportion, and at memory.max
        # it kills. A fixed gap between the two would not slow a large sandbox at all.
        self._write("memory.max", size + max(MEMORY_HEADROOM, size // 16))
        self._write("memory.high", size)

    def memory_held(self) -> int:
        stat = self._counters("memory.stat")
        return self._number("memory.current") - stat["active_file"] - stat["inactive_file"]

    def anonymous_memory(self) -> int:
        return self._counters("memory.stat")["anon"]

    def unwritten(self) -> int:
        return self._counters("memory.stat")["file_dirty"]

    async def memory_alarms(self) -> AsyncIterator[None]:
        # The file signals a change with EPOLLPRI, which the event loop can wait for only through a nested epoll.
        with open(self._file("memory.events"), "rb", buffering=0) as events, select.epoll() as changed:
            changed.register(events, select.EPOLLPRI)
            while True:
                await readable(changed.fileno())
                os.pread(events.fileno(), 4096, 0)
                yield

    def stalled(self, threshold: int) -> bool:
        return self.memory_held() > threshold

    def oom_kills(self) -> int:
        return self._counters("memory.events")["oom_kill"]


def open_cgroup(version: int, paths: dict[str, str]) -> Cgroup:
    return CgroupV1(paths) if version == 1 else CgroupV2(paths)


def write_setting(path: str | Path, value: object) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, str(value).encode())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        os.close(fd)


def read_counters(path: str | Path) -> dict[str, int]:
    words = Path(path).read_text().split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=True))
