"""Rows 1 to 5: how soon a sandbox answers."""

import asyncio
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hutch import AsyncSandbox, Pools, Sandbox, Secrets

from .baselines import PlainGvisor
from .figures import Comparison, timed

DEFAULT_POOL = 4
# The kernel goes on clearing up after a sandbox has exited. Neither side should pay for the other's.
SETTLE_SECONDS = 0.1


_options: dict[str, Any] = {}


def guard() -> None:
    Secrets().set("KEY", "made-up-key-0123456789", hosts=["api.example.com"])
    _options.update(network={"allow": ["api.example.com", "pypi.org", "*.pythonhosted.org"]}, secrets=["KEY"])


def _run_true(sandbox: Sandbox) -> dict[str, float]:
    results = []
    whole = timed(lambda: results.append(sandbox.run(["/bin/true"])))
    info = sandbox.process(results[0].id).info()
    assert info.exit_code == 0
    inside = (info.ended_at - info.started_at).total_seconds() * 1000
    return {"spawn inside": inside, "Hutch's share of the command": whole - inside}


def _create_and_run() -> tuple[Sandbox, dict[str, float]]:
    started = time.perf_counter()
    sandbox = Sandbox.create(**_options)
    created = (time.perf_counter() - started) * 1000
    return sandbox, {"create": created} | _run_true(sandbox)


def warm_start(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    row = Comparison("1. Create and /bin/true, from the pool", "runsc run", 10)
    for _ in range(100 * scale):
        Pools().set("base", DEFAULT_POOL, wait=True)
        time.sleep(SETTLE_SECONDS)
        row.baseline.append(timed(plain.run))
        time.sleep(SETTLE_SECONDS)
        sandbox, phases = _create_and_run()
        assert sandbox.last_seen.warm
        row.samples.append(phases)
        sandbox.destroy()
    yield row


def cold_start(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    row = Comparison("2. The same, 50 back to back with no pool", "gVisor's Python bindings", 1)
    Pools().set("base", 0)
    theirs = []
    for _ in range(50 * scale):
        row.baseline.append(timed(lambda: theirs.append(plain.run_with_bindings())))
        theirs.pop().close()  # Left running, their idle polling would slow the baseline.
    row.samples = [_create_and_run()[1] for _ in range(50 * scale)]
    destroy_all()
    yield row


def burst(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    count = 100 * scale
    row = Comparison(f"3. {count} at once from a pool of {count}", f"{count} runsc run at once", 8)

    async def create_and_run() -> None:
        sandbox = await AsyncSandbox.create(**_options)
        assert sandbox.last_seen.warm
        assert (await sandbox.run(["/bin/true"])).exit_code == 0

    async def all_at_once() -> float:
        await AsyncSandbox.list()
        started = time.perf_counter()
        await asyncio.gather(*(create_and_run() for _ in range(count)))
        return (time.perf_counter() - started) * 1000

    for _ in range(3):
        row.baseline.append(timed(lambda: plain.run(count)))
        Pools().set("base", count, wait=True)
        row.samples.append({"whole": asyncio.run(all_at_once())})
        Pools().set("base", 0)
        destroy_all()
    yield row


def one_command(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    row = Comparison("4. One command in a running sandbox", "runsc exec", 3)
    with Sandbox.create(**_options) as sandbox, plain.running() as theirs:
        Pools().set("base", DEFAULT_POOL, wait=True)
        for _ in range(200 * scale):
            row.baseline.append(timed(lambda: theirs.exec("/bin/true")))
            row.samples.append(_run_true(sandbox))
    yield row


def cli_exec(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    row = Comparison("5. `hutch exec` as a whole process", "runsc run", 1 / 1.3)
    with Sandbox.create() as sandbox:
        Pools().set("base", DEFAULT_POOL, wait=True)
        command = [Path(sys.executable).with_name("hutch"), "exec", sandbox.id, "/bin/true"]
        for _ in range(50 * scale):
            row.baseline.append(timed(plain.run))
            python = timed(lambda: subprocess.run([sys.executable, "-c", ""], check=True))
            whole = timed(lambda: subprocess.run(command, check=True))
            row.samples.append({"Python's start": python, "imports and requests": whole - python})
    yield row


def destroy_all() -> None:
    for sandbox in Sandbox.list():
        sandbox.destroy()
