"""Plain gVisor: the same runsc and image as Hutch's, with no network and no cgroup."""

import contextlib
import json
import os
import secrets
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import gvisor


class PlainGvisor:
    def __init__(self, runsc: Path, rootfs: Path, scratch: Path) -> None:
        self._rootfs, self._scratch = rootfs, scratch
        self._runsc = [str(runsc), f"--root={scratch}/runsc", "--network=none", "--ignore-cgroups"]
        self.state, self._restored = scratch / "state", []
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
    def running(self, program: list[str] | None = None) -> Iterator[RunningGvisor]:
        """Once `program` has printed a line."""
        id = secrets.token_hex(8)
        self._last_bundle = bundle = self._bundle(*program or ("/bin/sh", "-c", "echo; exec sleep infinity"))
        command = [*self._runsc, "run", "--bundle", bundle, id]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            try:
                yield RunningGvisor(self._runsc, id)
            finally:
                subprocess.run([*self._runsc, "kill", id, "KILL"], check=True)

    def restore(self, count: int) -> None:
        """`runsc restore` of `state` and then `runsc exec /bin/true`, `count` at once."""

        def one(id: str) -> None:
            restore = ["restore", "--detach", "--bundle", self._last_bundle, "--image-path", self.state, id]
            subprocess.run([*self._runsc, *restore], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)
            RunningGvisor(self._runsc, id).exec("/bin/true")

        self._restored = [secrets.token_hex(8) for _ in range(count)]
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(one, self._restored))

    def delete_restored(self) -> None:
        for process in [subprocess.Popen([*self._runsc, "delete", "--force", id]) for id in self._restored]:
            process.wait()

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
    def __init__(self, runsc: list[str], id: str) -> None:
        self._runsc, self._id = runsc, id

    def checkpoint(self, into: Path) -> None:
        options = ["--leave-running", "--compression=none", f"--image-path={into}"]
        subprocess.run([*self._runsc, "checkpoint", *options, self._id], check=True)

    def exec(self, *command: str, stdin: IO[bytes] | int = subprocess.DEVNULL, stdout: IO[bytes] | None = None) -> None:
        subprocess.run([*self._runsc, "exec", self._id, *command], stdin=stdin, stdout=stdout, check=True)

    def pipe_in(self, producer: list[str | Path], *command: str) -> None:
        with subprocess.Popen(producer, stdout=subprocess.PIPE) as source:
            self.exec(*command, stdin=source.stdout)

    def pipe_out(self, consumer: list[str | Path], *command: str) -> None:
        with subprocess.Popen(consumer, stdin=subprocess.PIPE) as sink:
            self.exec(*command, stdout=sink.stdin)
