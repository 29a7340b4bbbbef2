"""Health, the levels of pressure, the circuit and the drain."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually
from support.disks import filled, small_disk
from support.memory import remember, start_keeper
from support.tasks import GATE, let_go, outcome, sandbox_of, submit, until_output

from hutch import HostFullError, PausedError, Pools, Sandbox, Volumes

pytestmark = pytest.mark.slow
QUICK = "[pressure]\ncheck_every = 0.1\nemergency_after = 0\n"


def failing(daemon, route="readyz"):
    reply = daemon.http.get(f"http://hutch/{route}")
    checks = reply.json().get("checks", [])
    failed = reply.json().get("failed") or [each["name"] for each in checks if each["outcome"] == "failed"]
    assert reply.status_code == (503 if failed else 200)
    return failed


def test_each_level_acts_and_recovers_on_a_disk_that_fills(tmp_path, own_daemon, request):
    request.session.addfinalizer((undo := contextlib.ExitStack()).close)
    disk = undo.enter_context(small_disk(tmp_path, "20G"))
    daemon = own_daemon(f'[pool]\nsize = 1\nspares = 0\n[capacity]\ndisk_reserve = "400M"\n{QUICK}', parent=disk)
    (done := submit("echo result")).wait()
    until_output(running := submit(f"echo up; {GATE}"), "up")
    sandbox, total = Sandbox.create(), os.statvfs(disk).f_blocks * 4096
    eventually(lambda: Pools().list()[0].ready)
    (step := daemon.home / "parts/step-cached").touch()
    with contextlib.ExitStack() as filling:

        def fill(share, level):
            filling.enter_context(filled(disk, int(total * (1 - share))))
            assert daemon.status()["level"] == level

        fill(0.75, "normal")
        fill(0.85, "warning")
        Sandbox.create(disk="41G").destroy()
        fill(0.92, "degraded")
        for large in (lambda: Sandbox.create(disk="41G"), lambda: submit("true", sandbox={"disk": "41G"})):
            with pytest.raises(HostFullError, match="no disk over 40G"):
                large()
        assert (outcome(submit("true")), failing(daemon), step.exists()) == (("completed", None), [], True)
        fill(0.953, "critical")
        eventually(lambda: not Pools().list()[0].ready and not step.exists())
        fill(0.954, "critical")  # Again, as what it has just given up may have made room.
        for new in (Sandbox.create, sandbox.fork, lambda: submit("true"), lambda: Volumes().create("v", "16M")):
            with pytest.raises(HostFullError, match="storage is 95% full"):
                new()
        assert (failing(daemon), failing(daemon, "healthz"), daemon.cli("health").returncode) == (["storage"], [], 1)
        fill(0.965, "emergency")
        eventually(lambda: sandbox_of(running).info().paused_by == "pressure")
        assert (sandbox.run("echo on").stdout, running.info().state) == ("on\n", "running")
    eventually(lambda: sandbox_of(running).info().state == "running" and Pools().list()[0].ready)
    let_go(running)
    assert (outcome(running), failing(daemon, "healthz/deep")) == (("completed", None), [])
    assert [entry.text for entry in done.logs(streams=["stdout"])] == ["result\n"]


def test_short_of_memory_it_pauses_sandboxes_and_the_next_daemon_resumes_them(own_daemon):
    daemon = own_daemon(f"[pool]\nsize = 0\nspares = 0\n{QUICK}")
    start_keeper(sandbox := Sandbox.create())
    remember(sandbox, "kept")
    usual = (config := daemon.home / "hutch.toml").read_text()
    config.write_text(usual.replace(QUICK, f'{QUICK}emergency_memory = "4T"\n'))
    daemon.restart()
    eventually(lambda: sandbox.info().paused_by == "pressure")
    with pytest.raises(PausedError, match="until the host has room"):
        sandbox.run("true")
    assert failing(daemon) == ["memory"]
    config.write_text(usual)
    daemon.restart()
    eventually(lambda: sandbox.info().state == "running")
    assert remember(sandbox)[0] == ["kept"]


@pytest.mark.gvisor_only("Runtime faults")
def test_a_runtime_that_hangs_opens_the_circuit_while_all_else_works(own_daemon):
    daemon = own_daemon("[pool]\nsize = 0\nspares = 0\n[runtimes]\nstart_timeout = 3\ncircuit_wait = 3\n")
    sandbox, (runsc,) = Sandbox.create(), daemon.home.glob("parts/runsc-*")
    real = runsc.rename(daemon.home / "aside")
    runsc.write_text("#!/bin/sh\nexec sleep 600\n")
    runsc.chmod(0o755)
    with ThreadPoolExecutor(3) as threads:
        replies = threads.map(lambda _: daemon.http.post("/sandboxes"), range(3))
        assert sandbox.run("echo meanwhile").stdout == "meanwhile\n"
        assert all("did not finish" in reply.json()["detail"] for reply in replies)
    reply = daemon.http.post("/sandboxes")
    assert (reply.status_code, reply.headers["Retry-After"], failing(daemon)) == (503, "3", ["runtime"])
    assert ([each.id for each in Sandbox.list()], sandbox.run("true").exit_code) == ([sandbox.id], 0)
    real.replace(runsc)
    assert (Sandbox.create().run("true").exit_code, failing(daemon)) == (0, [])


def test_the_deep_check_notices_an_egress_process_that_does_not_answer(daemon):
    assert failing(daemon, "healthz/deep") == []
    os.kill(stopped := daemon.egress_pid(), signal.SIGSTOP)
    try:
        assert failing(daemon, "healthz/deep") == ["egress"]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(stopped, signal.SIGCONT)
    eventually(lambda: not failing(daemon, "healthz/deep"))


def test_a_drain_refuses_new_work_and_outlasts_a_restart(own_daemon):
    daemon = own_daemon("[pool]\nsize = 1\nspares = 0\n[tasks]\nconcurrency = 1\n")
    sandbox, running, queued = Sandbox.create(), submit(f"echo up; {GATE}"), submit("true")
    until_output(running, "up")
    assert "still at work: 1" in daemon.cli("node", "drain", "--timeout", "0.1").stderr
    daemon.restart()
    for new in (Sandbox.create, lambda: submit("true")):
        with pytest.raises(HostFullError, match="drained"):
            new()
    assert (failing(daemon), sandbox.run("true").exit_code, Pools().list()[0].ready) == (["admission"], 0, 0)
    let_go(running)
    assert daemon.report("node", "drain", "--wait") == {"drained": True, "tasks": 0, "sandboxes": 1}
    assert (outcome(running), "drained" in eventually(lambda: queued.info().waiting)) == (("completed", None), True)
    daemon.cli("node", "undrain")
    assert (outcome(queued), failing(daemon)) == (("completed", None), [])


def test_gc_says_what_it_would_take_of_tasks_and_leaves_their_patches(daemon):
    (task := submit("echo x >a; head -c 1M /dev/zero")).wait(100 * runtime.PATIENCE)
    assert [each for each in daemon.report("gc", "--tasks-older-than", "1h") if each["kind"] == "task"] == []
    (would,) = [each for each in daemon.report("gc", "--tasks-older-than", "0", "-n") if each["kind"] == "task"]
    assert (would["name"], would["size"] > 1 << 20, task.info().pruned_at) == (task.id, True, None)
    assert {each["kind"]: each["size"] for each in daemon.report("df")}["tasks"] > 1 << 20
    assert would in daemon.report("gc", "--tasks-older-than", "0")
    assert task.info().pruned_at and task.artifact().endswith(b"+x\n")
