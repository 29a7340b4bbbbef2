import contextlib
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually
from support.memory import remember, start_keeper

from hutch import ConflictError, RewoundError, Sandbox, Snapshot

pytestmark = pytest.mark.slow


def parents():
    return {each.name: each.last_seen.parent and Snapshot.get(each.last_seen.parent).name for each in Snapshot.list()}


def test_a_sandbox_goes_back_and_forth_and_can_undo_a_restore(sandbox):
    start_keeper(sandbox)
    snapshots = []
    for value in "abc":
        remember(sandbox, value)
        snapshots.append(sandbox.snapshot())
    remember(sandbox, "unsaved")
    for generation, index in enumerate([0, 2, 0, 1], 1):
        info = sandbox.restore(snapshots[index].id)
        assert (info.id, info.generation, info.head) == (sandbox.id, generation, snapshots[index].id)
        assert remember(sandbox) == (list("abc"[: index + 1]),) * 2
    first_left = [each for each in Snapshot.list(sandbox=sandbox) if each.last_seen.taken_by == "restore"][-1]
    sandbox.restore(first_left)
    assert remember(sandbox) == (["a", "b", "c", "unsaved"],) * 2


def test_the_last_eight_states_that_were_left_are_kept_until_the_sandbox_ends(sandbox):
    start = sandbox.snapshot()
    for number in range(10):
        remember(sandbox, number)
        sandbox.restore(start)
    left = Snapshot.list()[:-1]
    assert [remember(each.fork()[0])[0] for each in left] == [[str(number)] for number in range(9, 1, -1)]
    sandbox.restore(left[-1])
    assert remember(sandbox)[0] == ["2"]
    sandbox.destroy()
    assert [each.id for each in Snapshot.list()] == [start.id]


def test_history_is_what_a_sandbox_has_been_or_descends_from(daemon, sandbox):
    remember(sandbox, "early")
    early = sandbox.snapshot()
    remember(sandbox, "late")
    late = sandbox.snapshot()
    fork, sibling = sandbox.fork(2)
    for foreign in (sandbox.snapshot(), sibling.snapshot()):
        with pytest.raises(ConflictError, match="not in the history"):
            fork.restore(foreign)
    fork.restore(early)
    fork.restore(late)
    assert (remember(fork)[0], fork.run("hostname").stdout) == (["early", "late"], f"{fork.id}\n")


def test_lineage_is_recorded_on_every_path_and_survives_deletion(daemon, sandbox):
    sandbox.snapshot("root")
    sandbox.pause()
    sandbox.resume()
    sandbox.snapshot("resumed")
    Sandbox.create(snapshot="resumed").snapshot("created")
    (fork,) = sandbox.fork()
    forked = fork.snapshot("forked")
    assert forked.last_seen.parent == fork.info().snapshot == sandbox.info().head
    fork.destroy()
    sandbox.restore("root")
    sandbox.snapshot("restored")
    Snapshot.list()[1].delete()
    expected = {"root": None, "resumed": "root", "created": "resumed", "forked": "resumed", "restored": "root"}
    assert parents() == expected
    Snapshot.get("resumed").delete()
    drawn = daemon.cli("snapshot", "tree").stdout.splitlines()
    assert [line[: line.rindex(" ", 0, 8)] for line in drawn] == ["●", "├─○", "│ ├─●", "│ │ ▶", "│ └─●", "└─●", "  ▶"]
    assert ["root" in drawn[0], "(deleted)" in drawn[1], "created" in drawn[2], "forked" in drawn[4]] == [True] * 4
    Sandbox.list()[0].destroy()
    Snapshot.get("created").delete()
    assert parents() == {"root": None, "forked": "root", "restored": "root"}


def test_calls_and_cursors_from_before_a_restore_are_refused(daemon, sandbox):
    process = sandbox.start("echo old; cat")
    next(process.output())
    watch, snapshot, other_client = sandbox.files.watch("/tmp"), sandbox.snapshot(), Sandbox.get(sandbox.id)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(sandbox.run, "touch ran; sleep 600")
        eventually(lambda: sandbox.files.exists("ran"))
        undone = sandbox.start("sleep 600")
        sandbox.restore(snapshot)
        with pytest.raises(RewoundError):
            running.result(5)
    for stale in (lambda: next(process.output(2)), lambda: next(watch), undone.wait):
        with pytest.raises(RewoundError):
            stale()
    retry = daemon.http.post(
        f"/sandboxes/{sandbox.id}/exec", json={"command": "touch ran"}, headers={"Hutch-Generation": "0"}
    )
    assert (retry.status_code, retry.json()["code"], retry.headers["Hutch-Generation"]) == (409, "rewound", "1")
    assert not other_client.files.exists("ran")
    process.write("new\n")
    process.close_stdin()
    assert process.wait().stdout == "old\nnew\n"


def test_a_retry_rewinds_once(daemon, sandbox):
    body = {"snapshot": sandbox.snapshot().id}
    for _ in range(2):
        daemon.http.post(f"/sandboxes/{sandbox.id}/restore", json=body, headers={"Idempotency-Key": "k"})
        remember(sandbox, "after")
    assert (remember(sandbox)[0], sandbox.info().generation) == (["after"] * 2, 1)
    other = daemon.http.post(
        f"/sandboxes/{sandbox.id}/restore", json={"snapshot": "x"}, headers={"Idempotency-Key": "k"}
    )
    assert other.status_code == 409


def test_a_restore_keeps_the_sandboxs_own_variables(daemon):
    snapshot = Sandbox.create(env={"WHO": "source", "KEPT": "yes"}).snapshot()
    (fork,) = Sandbox.create(snapshot=snapshot, env={"WHO": "copy"}).fork(env={"OWN": "too"})
    fork.restore(snapshot)
    assert fork.run("echo $WHO $KEPT $OWN").stdout == "copy yes too\n"


def test_a_wedged_sandbox_is_restored_by_discarding_its_state_and_destroyed_at_once(daemon, sandbox):
    snapshot = sandbox.snapshot()

    def wedge():
        sandbox.start("sleep .1; while :; do kill -STOP 1; done")
        time.sleep(0.3)

    wedge()
    assert sandbox.restore(snapshot, discard=True).state == "running"
    assert (len(Snapshot.list()), sandbox.processes()) == (1, [])
    wedge()
    with ThreadPoolExecutor() as threads:
        saving = threads.submit(sandbox.snapshot)
        time.sleep(0.2)
        threads.submit(sandbox.destroy).result(10)
        assert saving.exception(10) is None or "destroyed" in str(saving.exception())


def test_a_failed_or_a_paused_sandbox_is_restored_to_running(sandbox):
    remember(sandbox, "kept")
    snapshot = sandbox.snapshot()
    sandbox.start(f"sleep .1; {runtime.SUICIDE}")
    eventually(lambda: sandbox.info().state == "failed")
    info = sandbox.restore(snapshot)
    assert (info.state, info.reason, remember(sandbox, "more")[0]) == ("running", None, ["kept", "more"])
    sandbox.pause()
    assert (sandbox.restore(snapshot).state, remember(sandbox)[0]) == ("running", ["kept"])
    sandbox.restore(Snapshot.list()[0])
    assert remember(sandbox)[0] == ["kept", "more"]


@pytest.mark.parametrize(
    "count",
    [20, pytest.param(500, marks=[pytest.mark.soak, pytest.mark.timeout(3600)])],
)
def test_restores_in_a_row_under_load(daemon, sandbox, count):
    start_keeper(sandbox)
    remember(sandbox, "kept")
    snapshot, before = sandbox.snapshot(), daemon.status()
    with contextlib.ExitStack() as load:
        for _ in os.sched_getaffinity(0):
            spinning = load.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            load.callback(spinning.kill)
        for number in range(count):
            sandbox.restore(snapshot)
            assert remember(sandbox, number) == (["kept", str(number)],) * 2
    restores, fallbacks = (daemon.status()[name] - before[name] for name in ("restores", "fallbacks"))
    print(f"\n{restores} restores, of which {fallbacks} needed the fall back")
    assert restores == count
