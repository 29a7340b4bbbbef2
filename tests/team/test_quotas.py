import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import Daemon, eventually
from support.tasks import GATE, outcome, submit
from support.team import Member
from support.traffic import REACHED, outcomes, refusals
from support.world import LAN, WEB

from hutch import ForbiddenError, HutchError, Images, Pools, QuotaError, Sandbox, Task, Volumes

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shared_daemon(world):
    (daemon := Daemon(f"[pool]\nsize = 0\nspares = 0\n{world.settings()}", world=world)).start()
    yield daemon
    daemon.close()


@pytest.fixture
def join(daemon, world, monkeypatch):
    """The SDK then acts as that project's. Its requests are made on the daemon's host."""
    members = []

    def make(**settings):
        members.append(member := Member(daemon, **settings))
        for name, value in member.env.items():
            monkeypatch.setenv(name, value)
        return member

    with world.inside("host"):
        yield make
        for member in members:
            member.http.delete("/api/v1/pools/base")
            for sandbox in Sandbox.list(**member.connection):
                sandbox.destroy()
            for kind, key in (("tasks", "id"), ("snapshots", "id"), ("volumes", "name")):
                for each in member.http.get(f"/api/v1/{kind}").json()[kind]:
                    member.http.delete(f"/api/v1/{kind}/{each[key]}").raise_for_status()


def test_each_quota_holds_even_in_a_race(daemon, join):
    member = join(quotas={"sandboxes": 2, "memory": "3G", "cpus": 5, "disk": "25G", "pool": 1, "volumes": "20M"})

    def create(_):
        return member.http.post("/api/v1/sandboxes").status_code

    assert sorted(ThreadPoolExecutor(5).map(create, range(5))) == [201, 201, 409, 409, 409]
    first, second = Sandbox.list()
    second.pause()
    with pytest.raises(QuotaError, match="used 2 of its quota of 2 for sandboxes"):
        first.fork()
    second.destroy()
    for limit in ({"memory": "3G"}, {"cpus": 4}, {"disk": "16G"}):
        with pytest.raises(QuotaError, match=f"for {next(iter(limit))},"):
            Sandbox.create(**limit)
    Volumes().create("one", "16M")
    snapshot = first.snapshot(files_only=True)
    assert (
        daemon.cli("project", "set", member.project, "--snapshots", "1", "--images", "1M", "--cpus", "none").returncode
        == 0
    )
    for what, act in {
        "volumes": lambda: Volumes().create("two", "16M"),
        "pool": lambda: Pools().set("base", 2),
        "snapshots": first.snapshot,
        "images": lambda: snapshot.save_as_image("copy"),
    }.items():
        with pytest.raises(QuotaError, match=f"for {what},"):
            act()
    (shown,) = member.http.get("/api/v1/projects").json()["projects"]
    assert ("cpus" in shown["quotas"], shown["quotas"]["sandboxes"], shown["used"]["memory"]) == (False, 2, 1 << 30)
    assert "1/2" in daemon.cli("project", "ls").stdout


def test_tasks_wait_for_their_projects_quota(join):
    join(quotas={"sandboxes": 1, "tasks": 2, "memory": "2G"})
    first, second = (Task.submit({"agent": {"kind": "command", "command": each}}) for each in (GATE, "true"))
    assert "is at its quota" in eventually(lambda: second.info().waiting)
    for asked, what in (({}, "tasks"), ({"memory": "3G"}, "memory")):
        with pytest.raises(QuotaError, match=f"for {what},"):
            Task.submit({"agent": {"kind": "command", "command": "true"}, "sandbox": asked})
    first.cancel()
    assert (outcome(second), first.wait().state) == (("completed", None), "cancelled")


def test_a_failed_sandbox_needs_a_place_to_be_restored(join):
    join(quotas={"sandboxes": 1})
    snapshot = (failed := Sandbox.create()).snapshot()
    failed.start(f"sleep .1; {runtime.SUICIDE}")
    eventually(lambda: failed.info().state == "failed")
    with Sandbox.create(), pytest.raises(QuotaError, match="for sandboxes"):
        failed.restore(snapshot)
    assert failed.restore(snapshot).state == "running"


def test_a_task_whose_place_is_taken_waits_past_its_stages_limit(own_daemon):
    daemon = own_daemon(f"[pool]\nsize = 0\n[tasks.timeouts]\nprovisioning = {(limit := 4 * runtime.PATIENCE)}\n")
    daemon.cli("project", "set", "default", "--sandboxes", "2")
    with pytest.raises(QuotaError, match="needs 3"):
        submit("false", attempts=3, lifecycle={"failure_action": "preserve"})
    task, _ = submit("true", setup=GATE), Sandbox.create()
    lost = Sandbox.get(eventually(lambda: task.info().sandbox))
    daemon.cli("project", "set", "default", "--sandboxes", "1")
    lost.destroy()
    assert "quota" in eventually(lambda: task.info().waiting)
    time.sleep(limit + 1)
    assert task.info().state == "provisioning"


def test_a_project_opens_no_private_address_unless_it_may(daemon, join):
    member = join()
    sandbox = Sandbox.create(network={"allow": ["*", "10.9.0.0/24"]})
    assert outcomes(sandbox, WEB, LAN) == [REACHED, "ECONNREFUSED"]
    assert refusals(sandbox)[0].endswith("the sandbox's project may open none")
    with pytest.raises(HutchError, match="project may open none"):
        sandbox.mount("/bucket", "s3://bucket", endpoint=f"http://{LAN}")
    with pytest.raises(ForbiddenError, match="a private address"):
        Images().pull(f"{LAN}:5000/image")
    assert daemon.cli("project", "set", member.project, "--private-networks").returncode == 0
    assert outcomes(sandbox, LAN) == [REACHED]
