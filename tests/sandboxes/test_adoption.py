import os
import random
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import runtime
from support.daemon import eventually, kill_and_wait

from hutch import Sandbox

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("number", [pytest.param(signal.SIGKILL, marks=pytest.mark.sample), signal.SIGTERM])
def test_sandboxes_and_their_output_outlive_the_daemon(daemon, number):
    idle, busy = Sandbox.create(name="idle", ttl="1h"), Sandbox.create(tags={"a": "b"})
    process = busy.start("for i in $(seq 60); do echo $i; sleep .05; done; read line; echo $line")
    before = [sandbox.info() for sandbox in (idle, busy)]
    time.sleep(0.5)
    daemon.kill(number)
    time.sleep(1)
    daemon.start()
    assert [sandbox.info() for sandbox in (idle, busy)] == before
    assert idle.run("echo awake").stdout == "awake\n"
    process.write("end\n")
    assert process.wait().stdout.split() == [*map(str, range(1, 61)), "end"]


def test_calls_in_flight_carry_on(daemon, sandbox, tmp_path):
    data = os.urandom(40 << 20)
    sandbox.files.write("big", data)
    reading = sandbox.files.stream("big")
    first = next(reading)
    watch = sandbox.files.watch("/tmp")
    with ThreadPoolExecutor(4) as threads:
        running = threads.submit(sandbox.run, "echo once >>count; echo a; sleep 2; touch /tmp/seen; cat count")
        feeding = threads.submit(sandbox.run, "sleep 2; cat", stdin=data)
        eventually(lambda: len(sandbox.processes()) == 2)
        daemon.kill()
        creating = threads.submit(Sandbox.create)
        writing = threads.submit(sandbox.files.write, "copy", data)
        daemon.start()
        assert running.result().stdout == "a\nonce\n"
        assert feeding.result().stdout_bytes == data
        assert creating.result().run("true").exit_code == 0
        writing.result()
    assert first + b"".join(reading) == data == sandbox.files.read("copy")
    assert next(watch).path == "/tmp/seen"


@pytest.mark.parametrize("direction", ["upload", "download"])
def test_a_transfer_carries_on_with_its_modes(daemon, sandbox, tmp_path, direction):
    (deep := tmp_path / "in/a/b").mkdir(parents=True)
    (deep / "big").write_bytes(data := os.urandom(40 << 20))
    deep.chmod(0o551)
    crashes = [daemon.restart]

    def crash_once(done, total):
        if done > 10 << 20 and crashes:
            crashes.pop()()

    sandbox.files.upload(tmp_path / "in", "tree", user="user", progress=crash_once if direction == "upload" else None)
    sandbox.files.download("tree", tmp_path / "out", progress=crash_once)
    assert not crashes
    assert sandbox.run("stat -c '%a %U' tree/a tree/a/b; ls -A tree/a/b").stdout == "755 user\n551 user\nbig\n"
    assert ((tmp_path / "out/a/b").stat().st_mode & 0o777, (tmp_path / "out/a/b/big").read_bytes()) == (0o551, data)


def test_what_cannot_be_adopted_does_not_stop_the_daemon(daemon, sandbox):
    daemon.kill()
    (stray := daemon.home / "machines/stray").write_text("")
    daemon.start()
    stray.unlink()
    assert sandbox.run("true").exit_code == 0


def test_crashes_at_any_moment_lose_repeat_and_leak_nothing(daemon):
    stop, moments = False, random.Random(1)

    def work(number):
        rounds = 0
        while not stop:
            sandbox = Sandbox.create(name=f"worker-{number}")
            sandbox.files.write("a", "written")
            sandbox.files.rename("a", "b")
            assert sandbox.run("cat >>b; cat b", stdin=" once").stdout == "written once"
            sandbox.destroy()
            rounds += 1
        return rounds

    with ThreadPoolExecutor(3) as threads:
        workers = [threads.submit(work, number) for number in range(3)]
        try:
            for _ in range(8):
                time.sleep(moments.uniform(0.3, 1) * runtime.PACE)
                daemon.restart()
                if runtime.MICROVM:  # Each daemon boots a template first, and no worker could get on without one.
                    Sandbox.create().destroy()
        finally:
            stop = True
        assert all(worker.result() for worker in workers)
    assert (Sandbox.list(), daemon.status()["orphans"]) == ([], 0)


def test_what_happened_while_the_daemon_was_down_is_noticed(daemon):
    dead, expired, starved = Sandbox.create(), Sandbox.create(), Sandbox.create(memory="128M")
    dead.run("echo last words >/proc/1/fd/2; sleep .2")
    pid = daemon.manifest_of(dead)["instance"]["pid"]
    hog = starved.start("sleep 1; python3 -c 'x = b\"x\" * (1 << 30)'")
    expired.extend(1)
    daemon.kill()
    kill_and_wait(pid)
    time.sleep(2)
    daemon.start()
    assert (dead.info().state, dead.info().reason) == ("failed", "it ended while the daemon was not running")
    assert "last words" in dead.info().console
    eventually(lambda: expired.info().state == "destroyed")
    assert hog.wait(30).oom_killed


def test_a_reused_pid_is_not_taken_for_the_sandbox(daemon, sandbox):
    manifest = daemon.manifest_of(sandbox)
    daemon.kill()
    kill_and_wait(pid := manifest["instance"]["pid"])
    path = daemon.home / "machines" / manifest["link"]["interface"][1:] / "machine.json"
    path.write_text(path.read_text().replace(f'"pid":{pid}', f'"pid":{os.getpid()}'))
    daemon.start()
    assert sandbox.info().state == "failed"


def test_a_live_sandbox_without_a_record_is_kept_for_a_day_and_never_pooled(own_daemon):
    daemon = own_daemon("[pool]\nsize = 1\n")
    pid = daemon.manifest_of(Sandbox.create())["instance"]["pid"]
    daemon.kill()
    with closing(sqlite3.connect(daemon.home / "hutch.db")) as database, database:
        database.execute("DELETE FROM sandboxes")
    daemon.start()
    assert daemon.status()["orphans"] == 1
    assert pid not in daemon.pool_pids() and os.path.exists(f"/proc/{pid}")
    (found,) = daemon.home.glob("machines/*/orphaned")
    os.utime(found, (0, time.time() - 86400))
    daemon.restart()
    daemon.assert_holds_only_its_pool()
    assert daemon.status()["orphans"] == 0
