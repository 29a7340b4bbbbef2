"""The code interpreter through each interface. One daemon serves them all, since its image takes a minute to build."""

import asyncio
import base64
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import Daemon, eventually
from support.e2b_sdks import JAVASCRIPT, PROGRAMS, older_python, run_javascript, run_python
from support.mcp_client import use_tools
from support.pages import first_block
from support.programs import index_for_guests

from hutch import (
    AsyncSandbox,
    BuildError,
    ConflictError,
    InvalidError,
    NotFoundError,
    Pools,
    Sandbox,
    Snapshot,
    Volumes,
)
from hutch.sandboxes.interpreters import PACKAGES

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400), pytest.mark.heavy]
IMAGE, WARM = "code-interpreter", "code-interpreter-warm"
MIRRORS = """
[network.mirrors]
"https://pypi.org/simple" = "https://mirror.example.com/files/wheels"
"""
DRAW = "random.random(), float(numpy.random.rand()), float(fresh.random()), float(seeded.random())"


@pytest.fixture(scope="module")
def shared_daemon(world):
    index = index_for_guests(*PACKAGES)
    shutil.copytree(index, world.site.directory / "wheels", copy_function=os.symlink)
    (daemon := Daemon("[pool]\nsize = 1\n" + world.settings() + MIRRORS, world=world)).start()
    yield daemon
    daemon.close()


@pytest.fixture
def daemon(shared_daemon, monkeypatch, no_other_daemon):
    monkeypatch.setenv("HUTCH_HOME", str(shared_daemon.home))
    yield shared_daemon
    for sandbox in Sandbox.list():
        sandbox.destroy()
    shared_daemon.assert_holds_only_its_pool()


@pytest.fixture
def box(daemon):
    return Sandbox.create(image=IMAGE)


def test_cells_share_variables_and_show_what_a_notebook_would(daemon):
    Sandbox.create(image=IMAGE).destroy()
    Pools().set(WARM, 1, wait=True)
    box = Sandbox.create(image=IMAGE, env={"A": "of the sandbox"})
    loaded = box.run_code(
        "import os, sys; {'numpy', 'pandas', 'matplotlib.pyplot'} <= set(sys.modules), 'pandas' in dir()"
    )
    assert (box.last_seen.warm, loaded.text) == (True, "(True, False)")
    result = box.run_code("x = 6\nprint('é'); os.system('echo child >&2')\nos.environ['A'], os.getcwd(), x * 7")
    assert (result.stdout, result.text, result.error) == ("é\n", "('of the sandbox', '/workspace', 42)", None)
    assert [box.run_code("os.getenv('B')", env=env).text for env in ({"B": "b"}, {})] == ["'b'", None]

    error = box.run_code("def f(): 1 / 0\nf()").error
    assert (error.name, error.text) == ("ZeroDivisionError", "division by zero")
    assert "def f(): 1 / 0" in error.traceback and "\x1b" not in error.traceback
    assert (box.run_code("exit()").error.name, box.run_code("import time; time.sleep(0.3); x").text) == (
        "SystemExit",
        "6",
    )
    assert box.run_code("input()").error.name == "StdinNotImplementedError"
    shown = box.run_code("import pandas, matplotlib.pyplot as p; p.plot([x]); p.show(); pandas.DataFrame({'a': [x]})")
    assert (shown.displays[0].png[1:4], "<td>6</td>" in shown.value.html) == (b"PNG", True)
    flood = box.run_code("print('y' * 3_000_000)", max_output="1M")
    assert (len(flood.stdout), flood.truncated) == (1 << 20, True)


def test_contexts_are_apart_and_outlive_each_others_kernels(box):
    assert box.run_code("import os; x = 1; os.getcwd()", cwd="/opt").text == "'/opt'"
    assert box.run_code("import os; 'x' in dir(), os.getcwd()", context="b", cwd="/tmp").text == "(False, '/tmp')"
    assert [(each.name, each.cwd) for each in box.contexts()] == [("default", "/opt"), ("b", "/tmp")]
    died = box.run_code("os._exit(1)", context="b")
    assert (died.error.name, died.restarted, box.run_code("x").text) == ("KernelDied", True, "1")
    assert box.run_code("'os' in dir()", context="b").text == "False"
    box.remove_context("b")
    with pytest.raises(NotFoundError):
        box.remove_context("b")
    for bad in ({"language": "cobol"}, {"cwd": "/absent"}):
        with pytest.raises(InvalidError, match=next(iter(bad.values()))):
            box.run_code("1", context="c", **bad)
    with pytest.raises(ConflictError, match="pip install ipykernel"):
        Sandbox.create().run_code("1")


def test_a_timeout_or_a_reader_that_goes_interrupts_and_keeps_the_variables(box):
    box.run_code("x = 1")
    stopped = box.run_code("while True: print(x)", timeout=0.5 * runtime.PACE)
    assert (stopped.timed_out, stopped.error.name, stopped.restarted) == (True, "KeyboardInterrupt", False)
    events = box.stream_code("import time; print('begun'); time.sleep(600)")
    assert next(events).text == "begun\n"
    queued = box.run_code("x = 2", timeout=0.2)
    assert (queued.timed_out, queued.error.name) == (True, "NotRun")
    events.close()
    assert box.run_code("x").text == "1"
    killed = box.run_code("import signal; signal.signal(2, signal.SIG_IGN); time.sleep(600)", timeout=0.5)
    assert (killed.timed_out, killed.restarted, "ignored an interrupt" in killed.error.text) == (True, True, True)


def test_a_run_goes_on_once_through_a_restart_a_snapshot_and_a_pause(daemon, box):
    code = "import os, time; runs = globals().get('runs', 0) + 1; print('a'); open('/tmp/begun', 'w')\n"
    code += "while not os.path.exists('/tmp/go'): time.sleep(0.05)\nprint('b'); runs"
    with ThreadPoolExecutor() as threads:
        running = threads.submit(box.run_code, code)
        eventually(lambda: box.files.exists("/tmp/begun"))
        daemon.restart()
        box.snapshot().delete()
        box.pause()
        box.resume()
        box.files.write("/tmp/go", "")
        assert (running.result().stdout, running.result().text) == ("a\nb\n", "1")


def test_forks_keep_variables_and_draw_their_own_numbers_unless_seeded(box):
    def distinct(sandboxes):
        draws = [eval(each.run_code(DRAW).text) for each in sandboxes]
        return [len(set(column)) for column in zip(*draws, strict=True)]

    prepare = "import pickle, random, numpy; fresh, seeded = numpy.random.default_rng(), numpy.random.default_rng(1)"
    other = Sandbox.create(image=IMAGE)
    assert [each.run_code(prepare).error for each in (box, other)] == [None, None]
    assert distinct([box, other]) == [2, 2, 2, 1]
    assert distinct([box, *box.fork(2)]) == [3, 3, 3, 1]
    assert box.run_code("random.seed(1); numpy.random.seed(1); pickle.dumps([fresh, random.seed])").error is None
    assert distinct([box, *box.fork(1)]) == [1, 1, 2, 1]


def test_the_asynchronous_sdk_and_a_start_without_the_snapshot(daemon):
    async def use():
        await (await AsyncSandbox.create(image=IMAGE)).destroy()
        box = await AsyncSandbox.create(image=IMAGE, volumes={"/data": Volumes().create("data", "16M").name})
        return box.last_seen.snapshot, (await box.run_code("import pandas; 6 * 7")).text

    assert asyncio.run(use()) == (None, "42")
    assert [each.name for each in Snapshot.list()] == [WARM]


def test_variables_for_the_start_count_and_a_users_modules_do_not(daemon):
    box = Sandbox.create(image=IMAGE, env={"PYTHONPATH": "/opt"})
    for name in ("json", "numpy", "ipykernel_launcher"):
        box.files.write(f"{name}.py", "open('/ran', 'w')", user="user")
    said = box.run_code("import os, sys; '/opt' in sys.path, os.getcwd(), os.path.exists('/ran')")
    assert said.text == "(True, '/workspace', False)"


def test_the_pages_program(daemon):
    assert run_python(daemon, "-c", first_block("docs/code.md", "python")) == "42\n"


def test_through_mcp(daemon, box):
    async def work(tools):
        run = {"sandbox": box.id}
        text, plot = await tools.content("run_code", **run, code="import matplotlib.pyplot as p; p.plot([1]); 6 * 7")
        assert (text.text, plot.mime_type, base64.b64decode(plot.data)[1:4]) == ("42", "image/png", b"PNG")
        await tools.text("run_code", **run, code="p.figure().savefig('a.png'); p.close()")
        assert (await tools.content("read_file", **run, path="a.png"))[0].type == "image"
        assert "ZeroDivisionError" in await tools.text("run_code", **run, code="1 / 0")
        said = await tools.text("run_code", **run, code="print('y' * 99999)\nwhile True: pass", timeout=runtime.PACE)
        assert "characters were cut" in said and "stopped at its timeout" in said

    use_tools(daemon, "stdio", work)


@pytest.mark.parametrize("version", JAVASCRIPT)
def test_through_e2b(daemon, box, version):
    assert (
        run_python(daemon, PROGRAMS / "interpreter.py", env=older_python() if version == "2.45" else {}) == "passed\n"
    )
    assert run_javascript(daemon, PROGRAMS / "interpreter.mjs", version) == "passed\n"


def test_a_host_without_an_index_is_told_so(own_daemon):
    own_daemon()
    with pytest.raises(BuildError, match="needs PyPI"):
        Sandbox.create(image=IMAGE)
