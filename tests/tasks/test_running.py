import json

import pytest
from support import runtime
from support.daemon import eventually
from support.oci import with_a_shell
from support.tasks import GATE, events, let_go, outcome, output, run, sandbox_of, submit, until_output

from hutch import Images, Sandbox, Secrets, Task, Volumes

pytestmark = pytest.mark.slow

STUBBORN = "setsid sh -c 'trap \"echo child >>said\" TERM; while :; do sleep 0.05; done' & "
STUBBORN += "trap 'echo parent >>said; wait' TERM; echo up; wait"


@pytest.mark.sample
def test_a_task_goes_through_its_states_as_a_user_who_owns_the_workspace(daemon):
    command = 'id -un; stat -c %U . made ~/cache; echo $A; cat "$HUTCH_PROMPT_FILE"; ls -A'
    agent = {"kind": "command", "command": command, "prompt": "$(do) 'it'\n"}
    task = Task.submit({"agent": agent, "setup": "id -un; touch made ~/cache", "sandbox": {"env": {"A": "b"}}})
    assert (outcome(task), task.last_seen.exit_code) == (("completed", None), 0)
    assert output(task) == "root\nuser\nuser\nuser\nuser\nb\n$(do) 'it'\nmade\n"
    assert events(task, "state") == ["staging", "provisioning", "ready", "running", "completing", "completed"]
    assert (task.artifact(), Sandbox.list()) == (b"", [])


def test_the_network_narrows_before_the_agent_starts(daemon):
    Secrets().set("KEY", "made-up-value", hosts=["b.example.com"])
    ask = "for h in a b; do curl -sm 5 https://$h.example.com/hello || printf no; echo; done"
    task = run(
        f"{ask}; echo $KEY",
        setup=ask,
        verify=ask,
        sandbox={"network": {"allow": ["b.example.com"]}, "secrets": ["KEY"]},
    )
    a, b = "hello from a.example.com", "hello from b.example.com"
    assert output(task).splitlines() == [a, b, "no", b, Secrets().get("KEY").placeholder, "no", b]
    closed = run(f"{ask}; false", setup={"command": ask, "network": {"allow": ["a.example.com"]}})
    assert output(closed).splitlines() == [a, "no", "no", "no"]
    assert any("a.example.com" in each for each in events(closed, "refused"))


@pytest.mark.parametrize(
    ("fields", "failure", "error"),
    [
        ({"command": "echo x >a; kill -SEGV $$"}, "agent", "The agent was ended by signal 11."),
        ({"command": ["absent"]}, "agent", "The agent exited with code 127: hutch: absent: command not found"),
        ({"command": "true", "setup": "echo why; exit 2"}, "setup", "Setup exited with code 2: why"),
        ({"command": "echo x >a", "verify": "(exit 4)\ntrue\n"}, "verify", "Verify exited with code 4."),
        (
            {"command": "echo x >a; exec python3 -c 'b\"x\" * (1 << 30)'", "sandbox": {"memory": "128M"}},
            "out_of_memory",
            "The agent reached the memory limit of 128M.",
        ),
        (
            {"command": "echo x >a; cat /dev/zero >/tmp/all", "sandbox": {"disk": "32M"}},
            "disk_full",
            "The agent exited with code 1, with its disk of 32M full.",
        ),
    ],
)
def test_a_failure_says_why_and_still_leaves_the_patch(daemon, fields, failure, error):
    task = run(**fields)
    assert (task.last_seen.state, task.last_seen.failure, task.last_seen.error) == ("failed", failure, error)
    assert task.artifact().endswith(b"+x\n") == ("echo x" in fields["command"])


def test_a_timeout_warns_then_signals_the_whole_tree_then_kills(daemon):
    task = run(STUBBORN, lifecycle={"timeout": f"{2 * runtime.PACE}s"})
    assert outcome(task) == ("failed", "timeout")
    assert events(task, "warning") == [
        f"It has used {share}% of its time limit of {2 * runtime.PACE}s." for share in (80, 95)
    ]
    assert {b"+child", b"+parent"} <= set(task.artifact().splitlines())
    assert outcome(run("true", setup="sleep 60", lifecycle={"timeout": 1})) == ("failed", "timeout")
    assert outcome(run("true", verify="sleep 60", lifecycle={"timeout": 1})) == ("failed", "timeout")


def test_cancelling_in_any_state_leaks_nothing(daemon, forge):
    forge.mood = lambda: 5.0
    waits = "echo x >a; echo up; sleep 600"
    running = submit(waits, lifecycle={"failure_action": "preserve"})
    tasks = [
        submit("true", depends_on=[running.id]),
        submit("true", repository={"url": forge.url("slow")}),
        submit("true", setup=waits),
        submit("echo x >a", verify=waits),
        paused := submit(waits),
        running,
    ]
    for task in tasks[2:]:
        until_output(task, "up")
    sandbox_of(paused).pause()
    assert [task.cancel().state for task in tasks] == ["pending", "staging", "provisioning", *["running"] * 3]
    hasty = [submit("sleep 600", attempts=1 + number % 2) for number in range(8)]
    for task in hasty:
        task.cancel()
    assert {outcome(task) for task in tasks + hasty} == {("cancelled", "cancelled")}
    assert all(task.artifact().endswith(b"+x\n") for task in tasks[3:])
    assert (Sandbox.list(), running.cancel().state) == ([], "cancelled")


def test_hangs_silence_and_stages_have_limits(daemon_with):
    limits = {"no_output": 2, "no_progress": 3, "health_check": 0.1, "no_heartbeat": 2, "grace": 0.1}
    daemon = daemon_with(
        "".join(f"timeouts.{name} = {value * runtime.PACE}\n" for name, value in (limits | {"reach": 1}).items())
    )
    unheard = submit("echo up; sleep 600", lifecycle={"on_sandbox_loss": "fail"})
    until_output(unheard, "up")
    (link,) = json.loads(daemon.in_hub("ip", "-json", "link", "show", "type", "veth"))
    daemon.in_hub("ip", "link", "set", link["ifname"], "down")
    long = 6 * runtime.PACE
    idle, busy = submit(f"sleep {long}"), submit(f"timeout {long} sh -c 'while :; do :; done'; true")
    talking = submit(f"for i in $(seq 20); do echo; sleep {0.2 * runtime.PACE}; done", lifecycle={"on_hang": "cancel"})
    stuck = submit("echo x >a; sleep 600", lifecycle={"on_hang": "cancel"})
    assert [outcome(task) for task in (idle, busy, talking, stuck)] == [("completed", None)] * 3 + [
        ("cancelled", "hang")
    ]
    assert [len(events(task, "hang")) for task in (idle, busy, talking)] == [2, 1, 0]
    assert stuck.artifact().endswith(b"+x\n")
    assert outcome(unheard) == ("failed", "sandbox_lost")
    assert "gave no answer" in unheard.last_seen.error


def test_a_full_host_is_waited_for_until_provisioning_is_out_of_time(own_daemon):
    limit = min(6 * runtime.PACE, 50)
    settings = f"[capacity]\nmax_sandboxes = 1\nqueue_timeout = 0.1\n[tasks.timeouts]\nprovisioning = {limit}\n"
    own_daemon(f"[pool]\nsize = 0\nspares = 0\n{settings}")
    first, second = submit(f"echo up; {GATE}"), submit("echo up; sleep 600")
    failed = eventually(lambda: Task.list(state="failed"))[0]
    assert (failed.last_seen.failure, failed.last_seen.error) == (
        "timeout",
        f"It was still provisioning after {limit}s.",
    )
    waiting = submit("true")
    assert "The host is full" in eventually(lambda: waiting.info().waiting)
    (second if failed.id == first.id else first).cancel()
    assert outcome(waiting) == ("completed", None)


def test_any_image_gets_a_user_and_a_patch(daemon, tmp_path):
    for name, config in {"rooted": {"WorkingDir": "/bin"}, "own": {"User": "app"}}.items():
        (tmp_path / name).write_bytes(with_a_shell(Env=["PYTHONPATH=/x", "PYTHONHOME=/x"], **config).oci_archive())
        Images().import_archive(tmp_path / name, name=name)
    rooted = run("id -u; echo x >new", sandbox={"image": "rooted"})
    own = run("id -u; echo x >new; echo y >~/mine", sandbox={"image": "own"})
    assert [(output(task), task.last_seen.workspace) for task in (rooted, own)] == [
        ("1000\n", "/bin"),
        ("500\n", "/workspace"),
    ]
    assert (outcome(own), rooted.artifact().count(b"diff --git"), rooted.artifact()) == (
        ("completed", None),
        1,
        own.artifact(),
    )


def test_volumes_and_snapshots_and_a_sandbox_that_cannot_be_had(daemon):
    Volumes().create("cache")
    mounted = {"volumes": {"/workspace/cache": "cache"}}
    task = submit(f"echo kept >cache/file; echo x >a; echo up; {GATE}", sandbox=mounted)
    until_output(task, "up")
    assert outcome(second := submit("true", sandbox=mounted)) == ("failed", "provisioning")
    assert "cache" in second.last_seen.error
    let_go(task)
    assert (outcome(task), task.artifact().count(b"diff --git")) == (("completed", None), 1)
    with Sandbox.create(**mounted) as sandbox:
        sandbox.run("cp cache/file /copy; echo old >old")
        snapshot = sandbox.snapshot()
    task = run("cat /copy old; rm old", sandbox={"snapshot": snapshot.id})
    assert (output(task), task.artifact().endswith(b"-old\n")) == ("kept\nold\n", True)
