"""Starts, saves and watches gVisor sandboxes."""

import asyncio
import contextlib
import errno
import os
import re
import shutil
import signal
from collections.abc import Awaitable, Callable
from pathlib import Path

from ...host.processes import HostProcess
from ...models.errors import HostError
from ..interface import Launch, ProcessInstance, Saved, time_to_move
from . import control, tcp_states
from .install import DEBIANS_BUILD
from .runsc import CRASH_LOG, Runsc

_REPORT_SIZE = 8 << 10

_NEARLY_FULL = 16 << 20


class GvisorInstance(ProcessInstance):
    def __init__(self, runtime: Gvisor, directory: Path, process: HostProcess) -> None:
        super().__init__(process)
        self._build, self._directory, self._time_to_load = runtime.build, directory, runtime.time_to_load
        self._runsc = Runsc(runtime.program, directory)

    async def start(self, state: Path | None, console: int) -> None:
        command = _restore(state) if state else ["start"]
        await self._runsc.start(self._process.pid, command, console, self._time_to_load(state))

    async def save(self, into: Path, seconds: float, end_connections: Callable[[], Awaitable[None]] | None) -> None:
        """No process may connect to the outside after its last connection has ended.

        A handshake makes a save fail. An open connection is reset in the middle of the save, which leaves an epoll that
        watches it in the saved state with a ready list that never empties.
        """
        try:
            if self._build == DEBIANS_BUILD:
                async with asyncio.timeout(seconds), contextlib.AsyncExitStack() as undo:
                    if end_connections:
                        await undo.enter_async_context(control.paused(self._directory))
                        await end_connections()
                    await control.checkpoint(self._directory, into)
                await asyncio.to_thread(tcp_states.mend, into / control.STATE)
            else:
                if end_connections:
                    await end_connections()
                await self._runsc.checkpoint(into, seconds)
        except TimeoutError:
            raise HostError(f"gVisor did not finish within {seconds:.0f} s") from None
        except HostError as error:
            # Depending on where a write fails, gVisor may say only that it met a nil pointer.
            if "no space left on device" in str(error) or shutil.disk_usage(into).free < _NEARLY_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            if deleted := re.search(r'dentry\((".*")\).beforeSave: deleted', str(error)):
                raise HostError(f"a process still uses {deleted[1]:.200}, which was deleted from a volume") from error
            raise

    async def recover(self, answers: Callable[[], Awaitable[bool]]) -> None:
        if control.may_be_paused(self._directory):
            await control.end_pause(self._directory, resume=not await answers())

    def disk_used(self, device: str) -> int:
        """The overlay is one file with no name."""
        number = os.stat(f"/dev/{device}").st_rdev
        for descriptor in Path(f"/proc/{self._process.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                if (status := descriptor.stat()).st_dev == number:
                    return status.st_blocks * 512
        return 0

    def describe_exit(self, code: int | None) -> str:
        if code is None:
            return "gVisor exited"
        if code < 0:
            return f"gVisor was ended by signal {-code} ({signal.strsignal(-code)})"
        if 128 < code < 128 + signal.NSIG:
            return f"the agent, PID 1, was ended by signal {code - 128} ({signal.strsignal(code - 128)})"
        return f"gVisor exited with code {code}"


class Gvisor:
    def __init__(self, program: Path, build: str, start_timeout: float) -> None:
        self.program, self.build, self._start_timeout = program, build, start_timeout

    def time_to_load(self, state: Path | None) -> float:
        return time_to_move(sum(file.stat().st_size for file in state.iterdir()) if state else 0, self._start_timeout)

    async def start(self, launch: Launch, state: Path | None, console: int) -> GvisorInstance:
        return await self._create(launch, _restore(state) if state else ["run", "--detach"], state, console)

    async def prepare(self, launch: Launch, console: int) -> GvisorInstance:
        return await self._create(launch, ["create"], None, console)

    def attach(self, saved: Saved, directory: Path) -> GvisorInstance | None:
        try:
            return GvisorInstance(self, directory, HostProcess(saved["pid"], saved["started"]))
        except ProcessLookupError:
            return None

    def crash_report(self, directory: Path) -> str:
        if not (log := directory / CRASH_LOG).exists():
            return ""
        with log.open(errors="replace") as file:
            return file.read(_REPORT_SIZE)

    def host_tasks(self, processes: int) -> int:
        # gVisor crashes if it is refused a thread, so only the guest's own limit may ever be reached.
        return 8 * processes + 16 * (os.cpu_count() or 1) + 256

    async def _create(self, launch: Launch, command: list[str], state: Path | None, console: int) -> GvisorInstance:
        pid = await Runsc(self.program, launch.directory).create(launch, command, console, self.time_to_load(state))
        return GvisorInstance(self, launch.directory, HostProcess(pid))


def _restore(state: Path) -> list[str]:
    return ["restore", "--detach", f"--image-path={state}"]
