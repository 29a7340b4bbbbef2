import pytest
from support.tasks import GATE, let_go, lose, outcome, output, run, sandbox_of, submit, until_output

from hutch import Sandbox, Snapshot

pytestmark = pytest.mark.slow


def test_setup_runs_once_and_the_first_to_pass_is_kept(daemon):
    command = f"cat from-setup; echo $HUTCH_ATTEMPT >answer; {GATE}"
    task = submit(command, setup="echo $RANDOM$RANDOM | tee from-setup", verify="grep -qv 1 answer", attempts=3)
    until_output(task, "\n", 4)
    assert len(set(output(task).split())) == 1
    lose(daemon, task, 3)
    until_output(task, "\n", 5)
    let_go(task, 1)
    let_go(task, 3)
    info = task.wait()
    assert (info.state, info.attempt, info.attempts[1].state, info.attempts[2].resumes) == (
        "completed",
        3,
        "cancelled",
        1,
    )
    assert [task.artifact(attempt=number)[-3:] for number in (1, 2, 3, None)] == [b"+1\n", b"+2\n", b"+3\n", b"+3\n"]
    assert [output(task, attempt=number).count("\n") for number in (1, 2, 3)] == [2, 1, 2]
    assert (Sandbox.list(), Snapshot.list()) == ([], [])


def test_select_all_runs_each_to_its_end(daemon):
    task = run(
        "sleep 0.$((HUTCH_ATTEMPT * 3)); echo $HUTCH_ATTEMPT >n", verify="grep -qv 3 n", attempts=4, select="all"
    )
    assert [attempt.verify_exit_code for attempt in task.last_seen.attempts] == [0, 0, 1, 0]
    assert (outcome(task), task.last_seen.attempt) == (("completed", None), 1)


def test_when_none_passes_each_can_be_kept(daemon):
    task = run("exit $HUTCH_ATTEMPT", attempts=2, lifecycle={"failure_action": "preserve"})
    assert (task.last_seen.state, task.last_seen.error) == (
        "failed_preserved",
        "None of its 2 attempts passed. Attempt 1: The agent exited with code 1.",
    )
    assert [sandbox_of(task, number).last_seen.state for number in (1, 2)] == ["paused"] * 2
    assert (task.cancel().state, Sandbox.list()) == ("failed", [])
