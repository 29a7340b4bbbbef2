"""Rows 13 and 14, and what has no target: how soon a task ends, how soon a daemon is back, and large artifacts."""

import os
import re
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hutch import Pools, Sandbox, Task
from hutch.host import kernel

from .baselines import PlainGvisor
from .daemon import await_spares, daemon_pid
from .figures import Comparison, percentiles, timed
from .starts import DEFAULT_POOL, destroy_all

_SETTLE_SECONDS = 0.1


def _submit(command: str | list[str], **fields: Any) -> Task:
    return Task.submit({"agent": {"kind": "command", "command": command}, **fields})


def _phases(command: str | list[str], **fields: Any) -> dict[str, float]:
    """By the times of its events."""
    began = time.time()
    info = (task := _submit(command, **fields)).wait()
    ended = time.time()
    assert info.state == "completed", info.error
    marks = [("submit and queue", began), *((each.text, each.occurred_at.timestamp()) for each in task.events())]
    task.remove()
    return {name: (end - at) * 1000 for (name, at), (_, end) in zip(marks, [*marks[1:], ("", ended)], strict=True)}


def one_command(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    for title, command in (("/bin/true", ["/bin/true"]), ("a command that leaves a patch", ["touch", "file"])):
        row = Comparison(f"13. A task of {title}, from submit to completed", "runsc run", 1 / 3)
        for _ in range(40 * scale):
            Pools().set("base", DEFAULT_POOL, wait=True)
            time.sleep(_SETTLE_SECONDS)
            row.baseline.append(timed(plain.run))
            time.sleep(_SETTLE_SECONDS)
            row.samples.append(_phases(command))
        yield row


def _fill_the_pool() -> None:
    """So that neither side starts with that to do."""
    Pools().set("base", DEFAULT_POOL, wait=True)
    await_spares()


def _kill_daemon() -> None:
    kernel.pidfd_send_signal(fd := kernel.pidfd_open(daemon_pid()), signal.SIGKILL)
    select.select([fd], [], [])
    os.close(fd)


def _start_daemon() -> None:
    subprocess.run([sys.executable, "-m", "hutch", "serve", "--detach"], check=True)


def restart(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    """A task answers when its log has a line that was written while there was no daemon."""
    row = Comparison("14. kill -9 and restart, with 100 sandboxes and 20 tasks", "an empty daemon's start", 1 / 2)
    for _ in range(7):
        _fill_the_pool()
        _kill_daemon()
        row.baseline.append(timed(_start_daemon))
    sandboxes = [Sandbox.create() for _ in range(100 * scale)]
    for _ in range(7):
        command = "echo up; until [ -e /tmp/go ]; do sleep 1; done; sleep 3; echo on; exec sleep 600"
        tasks = [_submit(command) for _ in range(20)]
        cursors = [next(task.logs(streams=["stdout"])).cursor for task in tasks]
        _fill_the_pool()
        for task in tasks:
            Sandbox.get(str(task.info().sandbox)).files.write("/tmp/go", "")
        _kill_daemon()
        time.sleep(4.5)
        places = list(zip(tasks, cursors, strict=True))
        sample = {"start": timed(_start_daemon)}
        sample["a call to each sandbox"] = timed(lambda: [each.files.stat("/") for each in sandboxes])
        sample["each task's log"] = timed(lambda p=places: [next(t.logs(at, streams=["stdout"])) for t, at in p])
        row.samples.append(sample)
        for task in tasks:
            task.cancel()
        for task in tasks:
            task.wait()
            task.remove()
    destroy_all()
    yield row


def _peak_mib() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{daemon_pid()}/status").read_text())[0]) / 1024


def large(plain: PlainGvisor, scale: int) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        for number in range(5000 * scale):
            (path := Path(scratch, str(number % 100), f"{number}.txt")).parent.mkdir(exist_ok=True)
            path.write_text(f"line of file {number}\n" * 200)
        for arguments in ("init -q", "add .", "-c user.name=b -c user.email=b@example.com commit -qm all"):
            subprocess.run(["git", "-C", scratch, *arguments.split()], check=True)
        samples = [_phases("echo more | tee -a 1/*", repository={"url": scratch}) for _ in range(5)]
    means = " + ".join(f"{name} {sum(each[name] for each in samples) / 5:.0f}" for name in samples[0])
    yield f"A local repository of {5000 * scale} files: {percentiles([sum(s.values()) for s in samples])} = {means}"
    took = timed(lambda: sum(len(entry.data) for entry in _submit("seq 12000000").logs()))
    yield f"92 MiB of output, followed to its end: {took:.0f} ms"
    Path(f"/proc/{daemon_pid()}/clear_refs").write_text("5")
    before, make = _peak_mib(), "head -c 64M /dev/urandom >/tmp/a; for i in $(seq 160); do cat /tmp/a; done >/tmp/out"
    task = _submit(make, sandbox={"disk": "20G"}, lifecycle={"artifact_patterns": "/tmp/out", "checkpoint_every": 0})
    assert task.wait().state == "completed"
    marks = {each.text: each.occurred_at.timestamp() for each in task.events()}
    sizes: list[int] = []
    fetching = timed(lambda: sizes.extend(map(len, task.stream_artifact("/tmp/out"))))
    yield (
        f"An artifact of {sum(sizes) >> 30} GiB: collected in {marks['completed'] - marks['completing']:.0f} s,"
        f" read and checked in {fetching / 1000:.0f} s; the daemon's peak memory grew by {_peak_mib() - before:.0f} MiB"
    )
    task.remove()
