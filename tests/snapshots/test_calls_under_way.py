import contextlib
import hashlib
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually
from support.screen import Screen

from hutch import WaitTimeoutError

pytestmark = pytest.mark.slow


@pytest.fixture(params=["snapshot", "pause"])
def disturbing(request, sandbox):
    """Saves the sandbox over and over during a block, which is told whether three rounds are still to come."""

    @contextlib.contextmanager
    def disturb():
        done, rounds = threading.Event(), []

        def repeat():
            while not done.wait(0.1 * runtime.PATIENCE):
                if request.param == "snapshot":
                    sandbox.snapshot().delete()
                else:
                    sandbox.pause()
                    sandbox.resume()
                rounds.append(None)

        with ThreadPoolExecutor() as threads:
            repeating = threads.submit(repeat)
            try:
                yield lambda: len(rounds) < 3 and not repeating.done()
            finally:
                done.set()
            repeating.result()
        assert rounds

    return disturb


def test_a_commands_input_and_output(sandbox, disturbing):
    large = os.urandom(12 << 20)
    with ThreadPoolExecutor() as threads:
        echoing = threads.submit(sandbox.run, "sleep .5; cat", stdin=large)
        counting = threads.submit(sandbox.run, "for i in $(seq 60); do echo $i; sleep .005; done")
        eventually(lambda: len(sandbox.processes()) == 2)
        with disturbing():
            assert counting.result().stdout.split() == [str(number) for number in range(1, 61)]
            assert echoing.result().stdout_bytes == large


def test_an_upload_that_can_be_read_only_once(sandbox, disturbing):
    digest, pieces = hashlib.md5(), random.Random(0)

    def content():
        digest.update(first := bytes(8 << 20))
        yield first
        with disturbing() as more:
            while more():
                digest.update(piece := pieces.randbytes(pieces.randrange(100_000)))
                yield piece
                time.sleep(0.002)

    sandbox.files.write("upload", content())
    assert sandbox.run("md5sum upload; ls -A").stdout == f"{digest.hexdigest()}  upload\nupload\n"


def test_a_download_by_a_client_that_never_retries(daemon, sandbox, disturbing):
    expected = sandbox.run("head -c 40M /dev/urandom | tee big | md5sum").stdout.split()[0]
    digest = hashlib.md5()
    request = daemon.http.stream("GET", f"/sandboxes/{sandbox.id}/files/content", params={"path": "big"})
    with request as reply, disturbing() as more:
        for piece in reply.iter_raw(1 << 20):
            digest.update(piece)
            time.sleep(0.1 * more())
    assert digest.hexdigest() == expected


def test_a_tree_in_both_directions(sandbox, disturbing, tmp_path):
    files = {f"{number}": os.urandom(number * 37) for number in range(1000)}
    (tmp_path / "in").mkdir()
    for name, content in files.items():
        (tmp_path / "in" / name).write_bytes(content)
    for transfer, arguments in (
        (sandbox.files.upload, (tmp_path / "in", "t")),
        (sandbox.files.download, ("t", tmp_path / "out")),
    ):
        counts, more = [], []
        with contextlib.ExitStack() as stack:

            def progress(done, total, counts=counts, more=more, stack=stack):
                counts.append(done)
                if done > total // 2:
                    more[:] = more or [stack.enter_context(disturbing())]
                    time.sleep(0.03 * more[0]())

            transfer(*arguments, progress=progress)
        assert counts == sorted(counts)
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == files


@pytest.mark.qemu_sample
def test_a_terminal(daemon, sandbox, disturbing):
    screen = Screen(daemon, "shell", sandbox.id)
    screen.shows("#")
    screen.type("total=0\r")
    count = 0
    with disturbing() as more:
        while more():
            screen.type("((total++))\r")
            count += 1
            time.sleep(0.02)
    screen.type("echo sum=$total; exit 3\r")
    screen.shows(f"sum={count}")
    assert screen.exit_code() == 3


def test_a_watch(sandbox, disturbing):
    with sandbox.files.watch("/tmp") as watch:
        sandbox.start("for i in $(seq 40); do mkdir /tmp/$i; sleep .01; done")
        with disturbing():
            assert [next(watch).path for _ in range(40)] == [f"/tmp/{number}" for number in range(1, 41)]


def test_time_spent_paused_does_not_count_against_a_timeout(sandbox):
    limit = 1.5 * runtime.PACE
    with ThreadPoolExecutor() as threads:
        running = threads.submit(sandbox.run, "until [ -e go ]; do sleep .05; done; echo done", timeout=limit)
        endless = sandbox.start("sleep 600", timeout=limit)
        eventually(lambda: len(sandbox.processes()) == 2)
        waiting = threads.submit(endless.wait, limit / 3)
        time.sleep(0.1)
        sandbox.pause()
        with pytest.raises(WaitTimeoutError):
            waiting.result()
        sandbox.resume()
        sandbox.files.write("go", "")
        assert (running.result().stdout, running.result().timed_out) == ("done\n", False)
    assert endless.wait(4 * limit).timed_out


def test_a_fork_takes_over_no_call(daemon, sandbox):
    forks = []

    def content():
        yield bytes(8 << 20)
        forks.extend([*sandbox.fork(), *sandbox.snapshot(files_only=True).fork()])
        yield b"end"

    sandbox.files.write("upload", content())
    assert sandbox.files.stat("upload").size == (8 << 20) + 3
    assert [fork.run("sleep .1; ls -A").stdout for fork in forks] == ["", ""]
