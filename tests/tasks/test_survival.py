import contextlib
import os
import shutil
import signal
import sqlite3
import time
from pathlib import Path

import pytest
from support import runtime
from support.daemon import eventually, kill_and_wait
from support.forge import commit
from support.tasks import GATE, events, let_go, lose, outcome, output, run, sandbox_of, submit, until_output

import hutch
from hutch import ConflictError, NotRunningError, Sandbox, Snapshot

pytestmark = pytest.mark.slow
COUNT = f"me=$RANDOM$RANDOM; echo $me | tee first; {GATE}; echo $me | tee second; {GATE}"
OFTEN = {"checkpoint_every": 0.2}


def after_a_checkpoint(task):
    taken = len(events(task, "checkpoint"))
    eventually(lambda: len(events(task, "checkpoint")) > taken + 1)


def test_a_crash_in_every_state_runs_nothing_twice_and_loses_no_output(daemon, forge):
    commit(forge.directory / "survivor", {"file": "0\n"})
    forge.mood = lambda: 1.0
    step = "echo $0 >>/tmp/ran; echo up; until [ -e /tmp/go ]; do echo $((++n)); sleep 0.01; done; echo last $n"
    commands = {name: ["bash", "-c", f"umask 0; {step}", name] for name in ("setup", "agent", "verify")}
    artifacts = {"artifact_patterns": "/tmp/ran"}
    tasks = [
        submit("true", setup=commands["setup"], lifecycle=artifacts),
        submit(commands["agent"], lifecycle=artifacts),
        submit("true", verify=commands["verify"], lifecycle=artifacts),
    ]
    for task in tasks:
        until_output(task, "up")
    pending = submit("echo 1 >>file", depends_on=[tasks[1].id], repository={"url": forge.url("survivor")})
    staging = submit("echo 1 >>file", repository={"url": forge.url("survivor")})
    eventually(lambda: staging.info().state == "staging")
    follower, deadlines = tasks[1].logs(streams=["stdout"]), [task.info().expires_at for task in tasks]
    first = next(follower)
    daemon.restart()
    forge.mood = lambda: None
    for task in tasks:
        let_go(task)
    daemon.restart()
    assert {outcome(task) for task in (*tasks, pending, staging)} == {("completed", None)}
    for task, name in zip(tasks, commands, strict=True):
        *lines, last = output(task).splitlines()
        assert lines == ["up", *map(str, range(1, int(last.split()[1]) + 1))]
        assert task.artifact("/tmp/ran") == f"{name}\n".encode()
    assert (first.data + b"".join(entry.data for entry in follower)).decode() == output(tasks[1])
    assert [task.last_seen.expires_at for task in tasks] == deadlines
    assert pending.artifact() == staging.artifact() != b""


def test_a_daemon_that_hangs_starts_itself_again(own_daemon):
    daemon = own_daemon("[server]\nstall_limit = 2\n[pool]\nsize = 0\nspares = 0\n")
    task = submit(f"echo up; sleep 1; echo on; {GATE}")
    until_output(task, "up")
    (log,) = daemon.home.glob("tasks/*/log")
    aside = log.rename(log.with_name("aside"))
    os.mkfifo(log)  # Opening it never returns.
    eventually(lambda: "has stalled" in (daemon.home / "daemon.log").read_text())
    aside.replace(log)
    let_go(task)
    assert (outcome(task), output(task)) == (("completed", None), "up\non\n")


def test_deadlines_hold_while_there_is_no_daemon(daemon):
    limit = 3 * runtime.PACE
    in_time, late = (submit(f"echo up; sleep {seconds}", lifecycle={"timeout": limit}) for seconds in (limit / 2, 600))
    for task in (in_time, late):
        until_output(task, "up")
    daemon.kill()
    time.sleep(limit)
    daemon.start()
    assert (outcome(in_time), outcome(late)) == (("completed", None), ("failed", "timeout"))


def test_an_upgrade_a_shutdown_and_damage_to_the_stores(daemon_with, tmp_path):
    daemon = daemon_with("")
    task, damaged = submit(COUNT, setup="true"), submit(COUNT)
    for each in (task, damaged):
        until_output(each, "\n")
    shutil.copytree(Path(hutch.__file__).parent, newer := tmp_path / "hutch")
    for name, old, new in (
        ("tasks/workflows.py", "with running(uid):", "with running(str(uid)):"),
        ("tasks/inside/workspace.py", "import json", "import json  # Another release."),
        ("guest/agent.py", "import os", "import os  # Another release."),
    ):
        text = (newer / name).read_text()
        assert old in text
        (newer / name).write_text(text.replace(old, new))
    daemon.kill(signal.SIGTERM)
    daemon.env["PYTHONPATH"] = str(tmp_path)
    daemon.start()
    let_go(task)
    until_output(task, "\n", 2)
    assert "has no workflow" not in (daemon.home / "daemon.log").read_text()
    assert daemon.cli("shutdown").returncode == 0
    (daemon.home / "workflows.db").write_bytes(os.urandom(8192))
    with sqlite3.connect(daemon.home / "hutch.db") as database:
        database.execute("UPDATE tasks SET info = '{' WHERE id = ?", [damaged.id])
    database.close()
    daemon.start()
    let_go(task)
    assert (outcome(task), len(set(output(task).split())), events(task, "lost")) == (("completed", None), 1, [])
    assert (outcome(damaged), Sandbox.list()) == (("failed", "internal"), [])


def test_a_lost_sandbox_and_a_reboot_go_on_from_the_last_checkpoint(daemon):
    task = submit(COUNT, lifecycle=OFTEN)
    until_output(task, "\n")
    after_a_checkpoint(task)
    lose(daemon, task)
    eventually(lambda: events(task, "resumed"))
    after_a_checkpoint(task)
    let_go(task)
    until_output(task, "\n", 2)
    after_a_checkpoint(task)
    assert (len(Snapshot.list()) <= 4, task.info().attempts[0].checkpoint_at is not None) == (True, True)
    daemon.kill()
    for pid in [manifest["instance"]["pid"] for manifest in daemon.manifests().values() if manifest["instance"]]:
        kill_and_wait(pid)
    kill_and_wait(daemon.egress_pid())
    daemon.start()
    eventually(lambda: len(events(task, "resumed")) == 2)
    after_a_checkpoint(task)
    let_go(task)
    assert (outcome(task), task.last_seen.attempts[0].resumes, Snapshot.list()) == (("completed", None), 2, [])
    me, again = output(task).split()
    assert (me, task.artifact().count(f"+{me}\n".encode())) == (again, 2)
    assert all("Work since then is repeated" in each for each in events(task, "resumed"))


def test_a_pause_that_cannot_be_resumed_is_a_loss_and_a_pause_is_no_hang(daemon_with):
    daemon = daemon_with(
        f"checkpoint_share = 1\ntimeouts = {{no_output = {6 * runtime.PACE}, health_check = {runtime.PACE / 10}}}"
    )
    damaged = submit(COUNT, lifecycle=OFTEN)
    until_output(damaged, "\n")
    after_a_checkpoint(damaged)
    quiet, sandbox = submit(f"echo up; {GATE}", lifecycle={"on_hang": "cancel"}), sandbox_of(damaged).id
    until_output(quiet, "up")
    assert daemon.cli("shutdown").returncode == 0
    with contextlib.closing(sqlite3.connect(daemon.home / "hutch.db")) as database:
        (saved,) = database.execute("SELECT paused_in FROM sandboxes WHERE id = ?", [sandbox]).fetchone()
    os.truncate(next(daemon.home.glob(f"snapshots/{saved}/**/{runtime.SAVED}")), 10)
    time.sleep(5 * runtime.PACE)
    daemon.start()
    assert "goes on from" in eventually(lambda: events(damaged, "resumed"))[0]
    let_go(quiet)
    assert outcome(quiet) == ("completed", None)


def test_a_loss_late_in_setup_and_a_cancellation_while_the_log_is_stuck(daemon_with):
    daemon = daemon_with(f"timeouts = {{provisioning = {4 * runtime.PACE}, collect = {runtime.PACE}, grace = 0}}")
    long_setup, task = (
        submit("true", setup=f"echo up; {GATE}"),
        submit(f"echo x >a; echo up; {GATE}; echo on; sleep 600"),
    )
    until_output(task, "up")
    until_output(long_setup, "up")
    log = next(path for path in daemon.home.glob("tasks/*/log") if b"running" in path.read_bytes())
    aside = log.rename(log.with_name("aside"))
    log.symlink_to("/nonexistent/log")
    let_go(task)
    time.sleep(0.5)
    task.cancel()
    time.sleep(3.5 * runtime.PACE)
    aside.replace(log)
    assert (outcome(task), output(task), task.artifact()[-3:]) == (("cancelled", "cancelled"), "up\non\n", b"+x\n")
    lose(daemon, long_setup)
    until_output(long_setup, "up", 2)
    let_go(long_setup)
    assert outcome(long_setup) == ("completed", None)


def test_losses_that_are_not_made_good(daemon):
    fragile = submit(COUNT, lifecycle=OFTEN | {"on_sandbox_loss": "fail"})
    until_output(fragile, "\n")
    after_a_checkpoint(fragile)
    sandbox_of(fragile).destroy()
    assert (outcome(fragile), b"b/first" in fragile.artifact()) == (("failed", "sandbox_lost"), True)
    unlucky = submit(COUNT)
    for times in range(1, 5):
        until_output(unlucky, "\n", times)
        lose(daemon, unlucky)
    assert (outcome(unlucky), len(events(unlucky, "resumed"))) == (("failed", "sandbox_lost"), 3)


@pytest.mark.gvisor_only("Memory")
def test_a_sandbox_that_is_lost_for_memory_is_not_resumed(daemon):
    greedy = submit("echo up; exec sleep 600", sandbox={"memory": "128M"})
    until_output(greedy, "up")
    with contextlib.suppress(NotRunningError):
        while True:
            sandbox_of(greedy).run("cat /dev/zero >>/dev/hoard")
    assert (outcome(greedy), greedy.last_seen.attempts[0].resumes) == (("failed", "out_of_memory"), 0)


def test_a_checkpoint_waits_for_a_request_in_flight_but_not_for_an_idle_connection(daemon, world):
    hutch.Secrets().set("KEY", "made-up-value", hosts=["api.example.com"])
    program = """if 1:
        import http.client, time
        (api := http.client.HTTPSConnection("api.example.com")).request("GET", "/trickle")
        reply = api.getresponse()
        print(reply.read(4).decode(), flush=True)
        print(len(reply.read()), flush=True)
        time.sleep(600)
    """
    task = submit(["python3", "-c", program], lifecycle=OFTEN, sandbox={"network": "public", "secrets": ["KEY"]})
    until_output(task, "data")
    time.sleep(0.5)  # One that was taken just before may still be on its way to the log.
    taken = events(task, "checkpoint")
    time.sleep(1.5)
    assert events(task, "checkpoint") == taken
    world.loop.call_soon_threadsafe(world.site.go_on.set)
    after_a_checkpoint(task)
    assert output(task) == "data\n9\n"


def test_checkpoints_keep_to_their_share_of_the_time(daemon_with):
    daemon_with("checkpoint_share = 0.1")
    task = run("sleep 6", lifecycle={"checkpoint_every": 0.01})
    info = task.last_seen
    assert 0 < info.attempts[0].checkpoint_seconds < 0.1 * (info.ended_at - info.started_at).total_seconds()


def test_preserving_and_retrying(daemon):
    lifecycle = {"checkpoint_every": 2, "failure_action": "preserve"}
    task = submit(f"echo $RANDOM$RANDOM | tee me; {GATE}; test -e /tmp/mended", lifecycle=lifecycle)
    until_output(task, "\n")
    with pytest.raises(ConflictError, match="still running"):
        task.retry()
    dependant = submit("true", depends_on=[task.id])
    eventually(lambda: events(task, "checkpoint"))
    let_go(task)
    assert (outcome(task), outcome(dependant)) == (("failed_preserved", "agent"), ("failed", "dependency"))
    me = output(task).split()[0]
    assert daemon.cli("task", "shell", task.id, input="id -un; cat me").stdout == f"user\n{me}\n"
    assert sandbox_of(task).last_seen.state == "paused"
    anew = task.retry()
    until_output(anew, "\n")
    assert (output(anew).strip() != me, anew.cancel().retry_of) == (True, task.id)
    onward = task.retry(from_checkpoint=True)
    with pytest.raises(ConflictError, match="goes on from a checkpoint"):
        task.remove()
    until_output(onward, me)
    sandbox_of(onward).files.write("/tmp/mended", "")
    let_go(onward)
    assert (outcome(onward), onward.artifact()) == (("completed", None), task.artifact())
    assert outcome(dependant.retry()) == ("completed", None)
    with pytest.raises(ConflictError, match="no checkpoint"):
        dependant.retry(from_checkpoint=True)
