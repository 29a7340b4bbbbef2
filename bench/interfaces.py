"""Rows 18 to 20: E2B's SDK, the code interpreter and MCP."""

import asyncio
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import e2b
import e2b_code_interpreter
from mcp import Client, StdioServerParameters

from hutch import Images, Pools, Sandbox
from hutch.models.code import IMAGE
from hutch.sandboxes.interpreters import PACKAGES, SNAPSHOT
from tests.support.programs import index_for_guests

from .baselines import PlainGvisor
from .daemon import hutch
from .figures import Comparison, timed
from .starts import DEFAULT_POOL, SETTLE_SECONDS

_DOCKERFILE = "FROM base\nCOPY wheels /wheels\nRUN pip install --quiet --no-index /wheels/*/*.whl && rm -r /wheels\n"
_EXPRESSION = "import pandas; int(pandas.Series([20, 22]).sum())"


def through_e2b(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    os.environ |= json.loads(hutch("e2b", "env", "--json"))
    row = Comparison("18. Create and /bin/true through E2B's SDK, from the pool", "runsc run", 4)
    for _ in range(50 * scale):
        _settle("base", DEFAULT_POOL)
        row.baseline.append(timed(plain.run))
        time.sleep(SETTLE_SECONDS)
        sandbox, phases = _create_and_use(e2b.Sandbox.create, lambda made: made.commands.run("/bin/true"))
        row.samples.append(phases)
        sandbox.kill()
    yield row

    with e2b.Sandbox.create() as sandbox, plain.running() as theirs:
        row = Comparison("18. One command through E2B's SDK", "runsc exec", 0)
        for _ in range(100 * scale):
            row.baseline.append(timed(lambda: theirs.exec("/bin/true")))
            row.samples.append({"whole": timed(lambda: sandbox.commands.run("/bin/true"))})
        yield row

    with e2b.Sandbox.create() as sandbox, Sandbox.create() as own:
        content = os.urandom(scale * 64 << 20)
        row = Comparison(f"18. Writing and reading {len(content) >> 20} MiB through E2B's SDK", "Hutch's own SDK", 0)
        for _ in range(5):
            row.baseline.append(timed(lambda: (own.files.write("f", content), own.files.read("f"))))
            wrote = timed(lambda: sandbox.files.write("f", content))
            row.samples.append({"write": wrote, "read": timed(lambda: sandbox.files.read("f", format="bytes"))})
        yield row


def interpreter(_: PlainGvisor, scale: int) -> Iterator[Comparison]:
    os.environ |= json.loads(hutch("e2b", "env", "--json"))
    with tempfile.TemporaryDirectory() as context:  # From the tests' wheels, so that sandboxes need no network.
        shutil.copytree(index_for_guests(*PACKAGES), Path(context, "wheels"))
        Path(context, "Dockerfile").write_text(_DOCKERFILE)
        Images().build(IMAGE, context)
    with Sandbox.create(image=IMAGE) as running:
        for name, create in {
            "Hutch's": lambda: Sandbox.create(image=IMAGE),
            "E2B's": e2b_code_interpreter.Sandbox.create,
        }.items():
            row = Comparison(
                f"19. Create and a pandas expression, by {name} SDK", "a new python3 that imports pandas", 10
            )
            for _turn in range(15 * scale):
                _settle(SNAPSHOT, 2)
                row.baseline.append(
                    timed(lambda: _expect(running.run(["python3", "-c", "import pandas"]).exit_code, 0))
                )
                sandbox, phases = _create_and_use(create, lambda made: _expect(made.run_code(_EXPRESSION).text, "42"))
                row.samples.append(phases)
                sandbox.destroy() if isinstance(sandbox, Sandbox) else sandbox.kill()
            yield row
        row = Comparison("19. A later cell", "/bin/true in the same sandbox", 0)
        for _turn in range(100 * scale):
            row.baseline.append(timed(lambda: running.run(["/bin/true"])))
            row.samples.append({"whole": timed(lambda: running.run_code("6 * 7"))})
        yield row
    Pools().remove(SNAPSHOT)


def through_mcp(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    row = Comparison("20. Create and /bin/true through `hutch mcp`, from the pool", "runsc run", 2)

    async def measure() -> None:
        variables = {name: value for name, value in os.environ.items() if name.startswith("HUTCH_")}
        async with Client(
            StdioServerParameters(command=sys.executable, args=["-m", "hutch", "mcp"], env=variables)
        ) as mcp:
            for _ in range(30 * scale):
                _settle("base", DEFAULT_POOL)
                row.baseline.append(timed(plain.run))
                time.sleep(SETTLE_SECONDS)
                started = time.perf_counter()
                await mcp.call_tool("create_sandbox", {"name": "timed"})
                created = time.perf_counter()
                _expect((await mcp.call_tool("run", {"sandbox": "timed", "command": "/bin/true"})).is_error, False)
                row.samples.append(_phases(started, created))
                await mcp.call_tool("destroy_sandbox", {"sandbox": "timed"})

    asyncio.run(measure())
    yield row


def _create_and_use[S](create: Callable[[], S], use: Callable[[S], object]) -> tuple[S, dict[str, float]]:
    started = time.perf_counter()
    sandbox = create()
    created = time.perf_counter()
    use(sandbox)
    return sandbox, _phases(started, created)


def _phases(started: float, created: float) -> dict[str, float]:
    return {"create": (created - started) * 1000, "first result": (time.perf_counter() - created) * 1000}


def _settle(pool: str, size: int) -> None:
    Pools().set(pool, size, wait=True)
    time.sleep(SETTLE_SECONDS)


def _expect(found: object, wanted: object) -> None:
    assert found == wanted, found
