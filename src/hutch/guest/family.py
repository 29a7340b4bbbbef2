"""A command and all its descendants, tracked by a cgroup so that setsid and double forks do not escape."""

import contextlib
import os
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from . import clock

_KILL_SECONDS = 30.0


class Family(ABC):
    """Once empty it serves another command: that is cheaper than removing and making a cgroup."""

    def __init__(self, path: str) -> None:
        self._path = path
        os.mkdir(path)

    @abstractmethod
    def enter(self) -> Callable[[], object] | None:
        """The next process that the calling thread starts is born into it, if that first calls what this returns."""

    def ran_out_of_memory(self) -> bool:
        """Whether the kernel has killed a member for that, since `enter` or the last call."""
        return False

    def members(self) -> list[int]:
        with open(f"{self._path}/cgroup.procs", "rb", buffering=0) as file:
            return [pid for pid in map(int, file.read().split()) if pid > 1]

    def signal(self, number: int) -> None:
        send_signal(self.members(), number)

    def kill(self) -> None:
        """Returns once every member has exited."""
        deadline = clock.now() + _KILL_SECONDS
        # Stop them all first: each death would free a slot for a fork bomb to fill.
        stopped: set[int] = set()
        while (fresh := set(self.members()) - stopped) and clock.now() < deadline:
            send_signal(list(fresh), signal.SIGSTOP)
            stopped |= fresh
        pause = 0.0005
        while (members := self.members()) and clock.now() < deadline:
            send_signal(members, signal.SIGKILL)
            time.sleep(pause)
            pause = min(pause * 2, 0.05)


def send_signal(pids: list[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def is_runnable(pid: int) -> bool:
    with contextlib.suppress(OSError):
        return read_proc(pid, "stat").rpartition(") ")[2][:1] in ("R", "D")
    return False


def read_proc(pid: int, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read().decode(errors="replace")
