"""Rows 9 to 11: saving a sandbox and starting from what was saved, when idle and with a gibibyte in use."""

import asyncio
import shutil
import time
from collections.abc import Callable, Iterator

from hutch import AsyncSandbox, Pools, Sandbox

from .baselines import PlainGvisor
from .daemon import await_spares
from .figures import Comparison, timed
from .starts import DEFAULT_POOL, destroy_all

_FORKS = 20
_SETTLE_SECONDS = 0.2
_HOLD = "import os, time; kept = [os.urandom(1 << 20) for _ in range({})]; print(flush=True); time.sleep(1e6)"


def _loads(scale: int) -> Iterator[tuple[str, list[str] | None, int]]:
    """Its title, a command that prints a line once the load is in place, and how many samples to take."""
    size = 1024 * scale
    yield "idle", None, 40
    yield f"{scale} GiB of memory in use", ["python3", "-c", _HOLD.format(size)], 5
    yield f"{scale} GiB of files", ["sh", "-c", f"head -c {size}M /dev/urandom >big; echo; exec sleep infinity"], 5


def _loaded(command: list[str] | None, scale: int) -> Sandbox:
    sandbox = Sandbox.create(memory=f"{2 * scale}G")
    next(sandbox.start(command).output()) if command else sandbox.run(["/bin/true"])
    Pools().set("base", DEFAULT_POOL, wait=True)
    return sandbox


def _settled(work: Callable[[], object]) -> float:
    await_spares()
    time.sleep(_SETTLE_SECONDS)
    return timed(work)


def _true(sandbox: Sandbox) -> float:
    results = []
    whole = timed(lambda: results.append(sandbox.run(["/bin/true"])))
    assert results[0].exit_code == 0
    return whole


def snapshot(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    for title, command, rounds in _loads(scale):
        row = Comparison(f"9. Snapshot, {title}", "runsc checkpoint", 1 / 1.5)
        with _loaded(command, scale) as sandbox, plain.running(command) as theirs:
            for _ in range(rounds):
                row.baseline.append(_settled(lambda: theirs.checkpoint(plain.state)))
                shutil.rmtree(plain.state)
                made = []
                row.samples.append({"whole": _settled(lambda: made.append(sandbox.snapshot()))})  # noqa: B023
                made[0].delete()
        yield row


def restore(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    for title, command, rounds in _loads(scale):
        baseline = "runsc restore, then runsc exec"
        created = Comparison(f"10. Create from a snapshot and /bin/true, {title}", baseline, 1.5)
        resumed = Comparison(f"10. Resume and /bin/true, {title}", baseline, 1.5, created.baseline)
        unspared = Comparison(
            f"10. Create from a snapshot with no spare left, {title}", baseline, 1.5, created.baseline
        )
        pooled = Comparison(f"10. Create from a snapshot's pool and /bin/true, {title}", baseline, 10, created.baseline)
        with _loaded(command, scale) as source:
            saved = source.snapshot()
            with plain.running(command) as theirs:
                theirs.checkpoint(plain.state)

            def create(clock: Callable[[Callable[[], object]], float], saved=saved) -> dict[str, float]:
                made = []
                return {"create": clock(lambda: made.append(Sandbox.create(snapshot=saved))), "command": _true(made[0])}

            def destroy_copies(source=source) -> None:
                for each in Sandbox.list():
                    if each.id != source.id:
                        each.destroy()

            for _ in range(rounds):
                created.baseline.append(_settled(lambda: plain.restore(1)))
                plain.delete_restored()
                created.samples.append(create(_settled))
                destroy_copies()
                source.pause()
                resumed.samples.append({"resume": _settled(source.resume), "command": _true(source)})
            if not command:
                await_spares()
                unspared.samples = [create(timed) for _ in range(rounds)][2:]
                destroy_copies()
            for _ in range(rounds):
                Pools().set(saved, 2, wait=True)
                pooled.samples.append(create(_settled))
                destroy_copies()
            saved.delete()
        shutil.rmtree(plain.state)
        yield from (row for row in (created, resumed, unspared, pooled) if row.samples)


def fork(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    async def fork_and_run(id: str, count: int) -> dict[str, float]:
        source, started = await AsyncSandbox.get(id), time.perf_counter()
        forks = await source.fork(count)
        forked = time.perf_counter()
        assert not any(each.exit_code for each in await asyncio.gather(*(fork.run(["/bin/true"]) for fork in forks)))
        return {"fork": (forked - started) * 1000, "commands": (time.perf_counter() - forked) * 1000}

    for title, command, rounds in _loads(scale):
        count = _FORKS if not command else max(8 // scale, 1)  # More would not fit in memory.
        row = Comparison(f"11. Fork into {count}, {title}", f"{count} of row 10's baseline at once", 1.5)
        with plain.running(command) as theirs:
            theirs.checkpoint(plain.state)
        for _ in range(min(rounds, 7) if not command else 3):
            source = _loaded(command, scale)
            row.baseline.append(_settled(lambda: plain.restore(count)))  # noqa: B023
            plain.delete_restored()
            _settled(lambda: None)
            row.samples.append(asyncio.run(fork_and_run(source.id, count)))
            destroy_all()
        shutil.rmtree(plain.state)
        yield row
