"""Starts and watches gVisor sandboxes."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

from ...host import namespaces, programs
from ...host.processes import HostProcess
from ...models.errors import HostError
from ..interface import Launch, Saved
from .spec import describe

_START_SECONDS = 60
_CRASH_LOG = "crash.log"
_REPORT_SIZE = 8 << 10
# Joins each cgroup named before `--`, then becomes the command after it.
_JOIN = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'
_FLAGS = [
    # runsc's state stays in the machine's directory, by a path that is short enough for its control socket.
    "--root=/proc/self/cwd",
    f"--panic-log={_CRASH_LOG}",
    "--ignore-cgroups",
    "--network=sandbox",
    "--qdisc=none",
    # With no host files to reach, this only makes the sandbox run as `nobody` in a user namespace, not as root.
    "--directfs=false",
    "--net-disconnect-ok",
]


class GvisorInstance:
    def __init__(self, process: HostProcess) -> None:
        self._process = process
        self.saved: Saved = {"pid": process.pid, "started": process.started}

    def poll(self) -> bool:
        return not self._process.ends_within(0)

    async def wait(self) -> str:
        code = await self._process.wait()
        if code is None:
            return "gVisor exited"
        if code < 0:
            return f"gVisor was ended by signal {-code} ({signal.strsignal(-code)})"
        if 128 < code < 128 + signal.NSIG:
            return f"the agent, PID 1, was ended by signal {code - 128} ({signal.strsignal(code - 128)})"
        return f"gVisor exited with code {code}"

    def doze(self) -> None:
        self._process.signal(signal.SIGSTOP)

    def wake(self) -> None:
        self._process.signal(signal.SIGCONT)

    def stop(self) -> None:
        # Its helper processes have asked the kernel to kill them when it dies.
        self._process.signal(signal.SIGKILL)

    def detach(self) -> None:
        self._process.close()


class Gvisor:
    name = "gvisor"

    def __init__(self, runsc: Path, build: str) -> None:
        self.runsc, self.build = runsc, build

    async def start(self, launch: Launch, console: int) -> GvisorInstance:
        await namespaces.in_new_thread(lambda: self._run(launch, console))
        return GvisorInstance(HostProcess(int((launch.directory / "pid").read_text())))

    def attach(self, saved: Saved) -> GvisorInstance | None:
        try:
            return GvisorInstance(HostProcess(saved["pid"], saved["started"]))
        except ProcessLookupError:
            return None

    def crash_report(self, directory: Path) -> str:
        if not (log := directory / _CRASH_LOG).exists():
            return ""
        with log.open(errors="replace") as file:
            return file.read(_REPORT_SIZE)

    def host_tasks(self, processes: int) -> int:
        # gVisor crashes if it is refused a thread, so only the guest's own limit may ever be reached.
        return 8 * processes + 16 * (os.cpu_count() or 1) + 256

    def _run(self, launch: Launch, console: int) -> None:
        # gVisor's threads wake each other at every system call. Without preemption on wake-up, which this
        # policy turns off and the sandbox inherits, starting a program takes a fifth to a third less time.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        namespaces.enter_network(launch.network_namespace)
        namespaces.unshare(namespaces.MOUNT)
        (disk := launch.directory / "disk").mkdir()
        launch.mount_disk(disk)
        _pass_namespace_check(launch.directory)
        (launch.directory / "config.json").write_text(json.dumps(describe(launch, disk)))
        run = [str(self.runsc), *_FLAGS, "run", "--detach", "--pid-file=pid", launch.id]
        # A copy, because runsc hands its standard input over to the sandbox's user.
        with open(os.memfd_create("agent"), "r+b") as agent:
            agent.write(launch.agent)
            agent.seek(0)
            runsc = subprocess.Popen(
                ["sh", "-c", _JOIN, "sh", *launch.cgroup.entrances(), "--", *run],
                stdin=agent,
                stdout=console,
                stderr=console,
                cwd=launch.directory,
                env=programs.CLEAN_ENVIRONMENT,
                start_new_session=True,
            )
        # Popen's own wait with a timeout polls, at up to 50 ms.
        with runsc, contextlib.closing(HostProcess(runsc.pid)) as process:
            if not process.ends_within(_START_SECONDS):
                runsc.kill()
                raise HostError(f"runsc did not finish within {_START_SECONDS} s")
        if runsc.returncode:
            raise HostError(f"runsc failed with exit code {runsc.returncode}")


def _pass_namespace_check(directory: Path) -> None:
    """Older builds take a file that recent kernels show everywhere as a sign of the host's network namespace.

    See google/gvisor#10704. The check is not needed, as this thread is always in a new namespace. The kernel
    lets the sandbox mount its own /proc only if one with nothing hidden is in sight, hence the second one.
    """
    (proc := directory / "proc").mkdir()
    namespaces.mount("proc", proc, "proc")
    namespaces.mount("tmpfs", Path("/proc/sys/net/core"), "tmpfs", "size=4k")
