"""Host processes, known by PID and start time together, since a PID alone may have been reused."""

import asyncio
import contextlib
import os
import select
from functools import cache
from pathlib import Path

from ..guest import libc
from . import kernel

_PR_SET_CHILD_SUBREAPER = 36
# The PID behind each open handle. Whoever holds the handle wants the exit code.
_watched: dict[int, int] = {}


class HostProcess:
    def __init__(self, pid: int, started: str | None = None) -> None:
        """Raises ProcessLookupError if it has gone, or if `pid` now belongs to one with another start time."""
        self.pid = pid
        self._fd = kernel.pidfd_open(pid)
        self.started = _start_time(pid)
        if not self.started or started not in (None, self.started):
            os.close(self._fd)
            raise ProcessLookupError(pid)
        _watched[self._fd] = pid

    def ends_within(self, seconds: float) -> bool:
        exited = select.poll()
        exited.register(self._fd, select.POLLIN)
        return bool(exited.poll(seconds * 1000))

    def signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            kernel.pidfd_send_signal(self._fd, number)

    async def wait(self) -> int | None:
        """Reaps it. The exit code is negative for a signal, and None if it was not this process's child."""
        await readable(self._fd)
        try:
            result = os.waitid(kernel.P_PIDFD, self._fd, os.WEXITED | os.WNOHANG)
        except ChildProcessError:
            return None
        return result and (result.si_status if result.si_code == os.CLD_EXITED else -result.si_status)

    def close(self) -> None:
        del _watched[self._fd]
        os.close(self._fd)


async def readable(fd: int) -> None:
    loop = asyncio.get_running_loop()
    ready = asyncio.Event()
    loop.add_reader(fd, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(fd)


def become_subreaper() -> None:
    """Sandboxes then become this process's children, so it learns how they ended."""
    libc.call("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_strays() -> None:
    """A sandbox's helper processes become the main thread's children as it dies. Call this on that thread."""
    children = set(map(int, Path("/proc/thread-self/children").read_bytes().split()))
    for pid in children - set(_watched.values()):
        with contextlib.suppress(ChildProcessError):
            os.waitpid(pid, os.WNOHANG)


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def _start_time(pid: int) -> str | None:
    try:
        ticks = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[19].decode()
    except FileNotFoundError, ProcessLookupError:
        return None
    return f"{boot_id()}/{ticks}"
