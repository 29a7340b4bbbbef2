"""Runs `runsc` for one machine."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

from ...host import kernel, namespaces, programs
from ...host.processes import HostProcess
from ...models.errors import HostError
from ..interface import Launch, TooSlow
from .shortcut import skip_barrier_registration
from .spec import DISK, describe

CRASH_LOG = "crash.log"
# Joins each cgroup named before `--`, then becomes the command after it.
_JOIN = 'while [ "$1" != -- ]; do echo 0 >"$1" || exit; shift; done; shift; exec "$@"'
_FLAGS = [
    # runsc's state stays in the machine's directory, by a path that is short enough for its control socket.
    "--root=/proc/self/cwd",
    f"--panic-log={CRASH_LOG}",
    "--ignore-cgroups",
    "--network=sandbox",
    "--qdisc=none",
    # The sandbox then runs as `nobody` in a user namespace, and reaches volumes only through a file server.
    "--directfs=false",
    "--net-disconnect-ok",
]


class Runsc:
    """The container's id is the name of its directory."""

    def __init__(self, program: Path, directory: Path) -> None:
        self._program, self._directory = program, directory

    async def create(self, launch: Launch, arguments: list[str], console: int, seconds: float) -> int:
        """With a command that makes the sandbox's process. Returns the PID of that."""

        def in_thread() -> None:
            # gVisor's threads wake each other at every system call. Without preemption on wake-up, which this
            # policy turns off and the sandbox inherits, starting a program takes a fifth to a third less time.
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            _enter(launch.network_namespace)
            # The kernel lets the sandbox mount its own /proc only if one with nothing hidden is in sight.
            (proc := self._directory / "proc").mkdir()
            namespaces.mount("proc", proc, "proc")
            (disk := self._directory / DISK).mkdir()
            launch.mount_disk(disk)
            sources = [share.mount(self._directory / f"volume{n}") for n, share in enumerate(launch.shares)]
            (self._directory / "config.json").write_text(json.dumps(describe(launch, sources)))
            # A copy, because runsc hands its standard input over to the sandbox's user.
            with open(kernel.memfd_create("agent"), "r+b") as agent:
                agent.write(launch.agent)
                agent.seek(0)
                join = ["sh", "-c", _JOIN, "sh", *launch.cgroup.entrances(), "--"]
                self._run([*join, *self._command([*arguments, "--pid-file=pid"])], agent.fileno(), console, seconds)

        await namespaces.in_new_thread(in_thread)
        return int((self._directory / "pid").read_text())

    async def start(self, pid: int, arguments: list[str], console: int, seconds: float) -> None:
        """With a command that starts a sandbox whose process is already there."""

        def in_thread() -> None:
            with open(f"/proc/{pid}/ns/net") as network:
                _enter(network.fileno())
            self._run(self._command(arguments), subprocess.DEVNULL, console, seconds)

        await namespaces.in_new_thread(in_thread)

    async def checkpoint(self, into: Path, seconds: float) -> None:
        command = self._command(["checkpoint", "--leave-running", "--compression=none", f"--image-path={into}"])
        await namespaces.in_new_thread(lambda: programs.run(*command, cwd=self._directory, timeout=seconds))

    def _command(self, arguments: list[str]) -> list[str]:
        return [str(self._program), *_FLAGS, *arguments, self._directory.name]

    def _run(self, command: list[str], stdin: int, console: int, seconds: float) -> None:
        skip_barrier_registration()
        runsc = subprocess.Popen(
            command,
            stdin=stdin,
            stdout=console,
            stderr=console,
            cwd=self._directory,
            env=programs.CLEAN_ENVIRONMENT,
            start_new_session=True,
        )
        # Popen's own wait with a timeout polls, at up to 50 ms.
        with runsc, contextlib.closing(HostProcess(runsc.pid)) as process:
            if not process.ends_within(seconds):
                runsc.kill()
                raise TooSlow(f"runsc did not finish within {seconds:.0f} s")
        if runsc.returncode:
            raise HostError(f"runsc failed with exit code {runsc.returncode}")


def _enter(network: int) -> None:
    """Older builds take a file that recent kernels show everywhere as a sign of the host's network namespace.

    See google/gvisor#10704. That check is not needed, as a sandbox is always made in a new one, so the file is hidden.
    """
    namespaces.enter_network(network)
    namespaces.unshare(namespaces.MOUNT)
    namespaces.mount("tmpfs", Path("/proc/sys/net/core"), "tmpfs", "size=4k")
