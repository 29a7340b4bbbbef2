"""Plain gVisor: the same runsc and image as Hutch's, with no network and no cgroup."""

import contextlib
import json
import os
import secrets
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import gvisor


class PlainGvisor:
    def __init__(self, runsc: Path, rootfs: Path, scratch: Path) -> None:
        self._rootfs, self._scratch = rootfs, scratch
        self._runsc = [str(runsc), f"--root={scratch}/runsc", "--network=none", "--ignore-cgroups"]
        self._true = self._bundle("/bin/true")
        # The bindings have no other way to leave cgroups out.
        (wrapper := scratch / "runsc-without-cgroups").write_text(f'#!/bin/sh\nexec {runsc} --ignore-cgroups "$@"\n')
        wrapper.chmod(0o755)
        os.environ["RUNSC_PATH"] = str(wrapper)

    def run(self, count: int = 1) -> None:
        """`runsc run /bin/true`, `count` at once."""
        commands = [[*self._runsc, "run", "--bundle", self._true, secrets.token_hex(8)] for _ in range(count)]
        for process in [subprocess.Popen(command, stdin=subprocess.DEVNULL) for command in commands]:
            if process.wait():
                raise RuntimeError("runsc run failed")

    def run_with_bindings(self) -> gvisor.Sandbox:
        sandbox = gvisor.Sandbox()
        sandbox.exec("/bin/true")
        return sandbox

    @contextlib.contextmanager
    def running(self) -> Iterator["RunningGvisor"]:
        id = secrets.token_hex(8)
        bundle = self._bundle("/bin/sh", "-c", "echo; exec sleep infinity")
        command = [*self._runsc, "run", "--bundle", bundle, id]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            try:
                yield RunningGvisor([*self._runsc, "exec", id])
            finally:
                subprocess.run([*self._runsc, "kill", id, "KILL"], check=True)

    def _bundle(self, *command: str) -> Path:
        (bundle := self._scratch / secrets.token_hex(4)).mkdir()
        rootfs = {"type": "erofs", "source": str(self._rootfs), "overlay": f"dir={bundle}"}
        capabilities = ["CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER"]
        spec = {
            "ociVersion": "1.0.2",
            "process": {
                "args": command,
                "env": ["PATH=/usr/bin:/bin"],
                "cwd": "/workspace",
                "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), capabilities),
            },
            "root": {"path": str(bundle)},
            "annotations": {f"dev.gvisor.spec.rootfs.{key}": value for key, value in rootfs.items()},
        }
        (bundle / "config.json").write_text(json.dumps(spec))
        return bundle


class RunningGvisor:
    def __init__(self, prefix: list[str]) -> None:
        self.prefix = prefix

    def exec(self, *command: str, stdin: IO[bytes] | int = subprocess.DEVNULL, stdout: IO[bytes] | None = None) -> None:
        subprocess.run([*self.prefix, *command], stdin=stdin, stdout=stdout, check=True)

    def pipe_in(self, producer: list[str | Path], *command: str) -> None:
        with subprocess.Popen(producer, stdout=subprocess.PIPE) as source:
            self.exec(*command, stdin=source.stdout)

    def pipe_out(self, consumer: list[str | Path], *command: str) -> None:
        with subprocess.Popen(consumer, stdin=subprocess.PIPE) as sink:
            self.exec(*command, stdout=sink.stdin)
