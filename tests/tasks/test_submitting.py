import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually
from support.tasks import GATE, let_go, outcome, output, run, submit, until_output

from hutch import AsyncTask, ConflictError, HostError, HostFullError, InvalidError, NotFoundError, Task

pytestmark = pytest.mark.slow

YAML = b"metadata: {id: same}\nagent: {kind: command, command: echo hi}\n"


def test_the_same_id_with_the_same_manifest_is_the_same_task(daemon):
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda _: daemon.http.post("/tasks", content=YAML), range(8)))
    assert sorted(reply.status_code for reply in replies) == [200] * 7 + [201]
    assert output(run("echo hi", metadata={"id": "same"}, attempts=1)) == "hi\n"
    assert daemon.http.post("/tasks", content=YAML.replace(b"hi", b"ho")).status_code == 409
    keyed = {"content": YAML.partition(b"\n")[2], "headers": {"Idempotency-Key": "k"}}
    assert len({daemon.http.post("/tasks", **keyed).json()["id"] for _ in range(2)}) == 1
    assert len(Task.list()) == 2


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("sandbox:\n  image: absent", "line 3: sandbox.image: There is no image 'absent'"),
        ("sandbox:\n  secrets: [ABSENT]", "line 3: sandbox.secrets: There is no secret"),
        ("depends_on: absent", "line 2: depends_on: There is no task"),
        ("repository: {url: /etc}", "line 2: repository.url: the daemon reads no local path"),
        ("verify: {command: x, files: [/etc/passwd]}", "line 2: verify.files: the daemon reads no local path"),
    ],
)
def test_what_the_daemon_lacks_is_refused_at_once(daemon, lines, message):
    reply = daemon.http.post("/tasks", content=f"agent: {{kind: command, command: x}}\n{lines}")
    assert (reply.status_code, reply.json()["detail"][: len(message)]) == (422, message)
    assert Task.list() == []


def test_finding_listing_and_removing(daemon):
    first = run("true", metadata={"name": "twin", "labels": {"team": "a.b"}})
    second = run("false", metadata={"name": "twin", "labels": {"team": "c"}})
    assert (Task.get("twin").id, Task.get(first.id[:6]).id) == (second.id, first.id)
    assert [task.id for task in Task.list({"team": "a.b"})] == [first.id]
    assert [task["id"] for task in daemon.http.get("/tasks?state=failed").json()["tasks"]] == [second.id]
    page = daemon.http.get("/tasks?limit=1").json()
    assert daemon.http.get(f"/tasks?cursor={page['next_cursor']}").json()["tasks"][0]["id"] == first.id
    with pytest.raises(ConflictError, match="Cancel it first"):
        submit("sleep 60").remove()
    first.remove()
    with pytest.raises(NotFoundError):
        first.info()


def test_dependencies_order_tasks_and_pass_a_failure_on(daemon):
    first = submit(f"echo up; {GATE}", metadata={"id": "first"})
    second = submit("echo broken; exit 3", metadata={"id": "second"}, depends_on=["first"])
    third = submit("true", depends_on=["second"])
    until_output(first, "up")
    assert (second.info().state, second.last_seen.waiting) == ("pending", "It depends on first.")
    let_go(first)
    assert (outcome(second), outcome(third)) == (("failed", "agent"), ("failed", "dependency"))
    assert third.last_seen.error == "It depends on task second, which failed: The agent exited with code 3: broken"
    assert second.last_seen.started_at >= first.info().ended_at
    assert third.last_seen.started_at is None


def test_admission(daemon_with):
    daemon = daemon_with("concurrency = 2\nqueue = 2\nsubmissions_per_second = 5")
    wide = submit(f"echo up; {GATE}", attempts=2, select="all")
    until_output(wide, "up", 2)
    cancelled, queued = submit("true"), submit("true", lifecycle={"timeout": 2 * runtime.PACE})
    with pytest.raises(HostFullError, match="queue is at its limit of 2"):
        submit("true")
    assert eventually(lambda: queued.info().waiting) == "The limit is 2 attempts at once."
    assert [daemon.status()[f"tasks_{name}"] for name in ("running", "queued", "limit")] == [1, 2, 2]
    cancelled.cancel("not needed")
    assert (cancelled.wait(10 * runtime.PATIENCE).state, cancelled.last_seen.error) == (
        "cancelled",
        "It was cancelled: not needed",
    )
    replies = [daemon.http.post("/tasks", content="") for _ in range(30)]
    assert {reply.headers["Retry-After"] for reply in replies if reply.status_code == 429} == {"1"}
    with pytest.raises(TimeoutError):  # Time in the queue is not part of its limit.
        queued.wait(2.1 * runtime.PACE)
    let_go(wide)
    assert outcome(queued) == ("completed", None)
    wide.cancel()
    wide.wait()
    (daemon.home / "tasks").rename(daemon.home / "aside")
    with pytest.raises(HostError, match="cannot be stored"):
        submit("true")
    (daemon.home / "aside").rename(daemon.home / "tasks")
    assert len(Task.list()) == 3


def test_the_asynchronous_class(daemon, tmp_path):
    (tmp_path / "task.yaml").write_text("agent: {kind: command, command: echo one | tee file}")

    async def use():
        task = await AsyncTask.submit(tmp_path / "task.yaml")
        printed = [entry.data async for entry in task.logs(streams=["stdout"])]
        return printed, (await task.wait()).state, await task.artifact("changes.patch")

    printed, state, patch = asyncio.run(use())
    assert (printed, state, patch.endswith(b"+one\n")) == ([b"one\n"], "completed", True)
    (tmp_path / "task.yaml").write_text("\nagnet: {}")
    with pytest.raises(InvalidError, match=r"task\.yaml, line 2: unknown field 'agnet'"):
        Task.submit(tmp_path / "task.yaml")
    with pytest.raises(InvalidError, match="there is no /absent"):
        verify = {"command": "x", "files": "/absent"}
        Task.check({"$schema": "x", "agent": {"kind": "command", "command": "x"}, "verify": verify})
