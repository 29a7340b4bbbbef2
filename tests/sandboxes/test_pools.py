import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually, kill_and_wait

from hutch import NotFoundError, Pools, Sandbox


@pytest.mark.slow
def test_the_base_pool_is_on_by_default_and_serves_the_very_first_create(own_daemon):
    own_daemon("")
    if runtime.MICROVM:
        eventually(lambda: Pools().list()[0].ready)
    assert Sandbox.create().last_seen.warm
    assert [(pool.image, pool.size, pool.hits) for pool in Pools().list()] == [("base", 4, 1)]


@pytest.mark.sample
def test_options_do_not_cost_a_hit(daemon):
    Pools().set("base", 2, wait=True)
    limits = {"cpus": 1.5} if runtime.MICROVM else {"cpus": 1, "memory": "2G", "disk": "50G"}
    sandbox = Sandbox.create(name="n", tags={"a": "b"}, env={"E": "e"}, processes=99, **limits)
    assert sandbox.info().warm
    assert sandbox.processes() == []
    assert json.loads(sandbox.files.read("/run/hutch/metadata.json"))["id"] == sandbox.id
    most = "cat /sys/fs/cgroup/commands/pids.max" if runtime.MICROVM else "ulimit -u"
    assert sandbox.run(f"echo $E $({most})").stdout == "e 99\n"


@pytest.mark.slow
def test_no_two_callers_get_the_same_sandbox_and_an_empty_pool_falls_back(daemon):
    Pools().set("base", 2, wait=True)

    def use(number):
        sandbox = Sandbox.create()
        return sandbox.last_seen.warm, sandbox.run(f"echo {number} >>mark; cat mark").stdout

    with ThreadPoolExecutor(6) as threads:
        warm, marks = zip(*threads.map(use, range(6)), strict=True)
    assert marks == tuple(f"{number}\n" for number in range(6))
    assert set(warm) == {True, False}


def test_a_member_that_dies_is_replaced(daemon):
    Pools().set("base", 2, wait=True)
    dead = daemon.pool_pids()
    for pid in dead:
        kill_and_wait(pid, signal.SIGKILL)
    eventually(lambda: Pools().list()[0].ready == 2 and not set(dead) & set(daemon.pool_pids()))
    assert Sandbox.create().run("true").exit_code == 0


@pytest.mark.slow
def test_a_member_that_does_not_answer_is_never_handed_over(own_daemon):
    daemon = own_daemon("[pool]\nsize = 1\nspares = 0\n")
    Pools().set("base", 1, wait=True)
    (manifest,) = daemon.manifests().values()
    daemon.in_hub("ip", "link", "set", manifest["link"]["interface"], "down")
    sandbox = Sandbox.create(tags={"a": "b"})
    assert (sandbox.info().warm, sandbox.run("true").exit_code) == (False, 0)
    assert [event.message.partition(";")[0] for event in sandbox.history()] == ["cold start"]


@pytest.mark.slow
def test_a_pool_keeps_its_size_and_its_members_across_restarts(own_daemon):
    daemon = own_daemon("")
    Pools().set("base", 3, wait=True)
    members = eventually(lambda: len(pids := daemon.pool_pids()) == 3 and pids)
    daemon.restart()
    assert [(pool.size, pool.ready) for pool in Pools().list()] == [(3, 3)]
    assert sorted(daemon.pool_pids()) == sorted(members)
    assert Sandbox.create().last_seen.warm
    Pools().remove("base")
    daemon.restart()
    assert Pools().list() == []


@pytest.mark.slow
def test_members_of_an_older_edition_are_not_adopted(own_daemon):
    daemon = own_daemon("[pool]\nsize = 1\nspares = 0\n")
    Pools().set("base", 1, wait=True)
    daemon.kill()
    ((id, manifest),) = daemon.manifests().items()
    (daemon.home / "machines" / id / "machine.json").write_text(json.dumps(manifest | {"edition": "older"}))
    daemon.start()
    assert id not in daemon.manifests()


@pytest.mark.slow
def test_a_daemon_that_is_stopped_in_a_burst_stops_and_the_creates_carry_on(own_daemon):
    daemon = own_daemon()
    Pools().set("base", 12, wait=True)
    with ThreadPoolExecutor(30) as threads:
        creates = [threads.submit(Sandbox.create) for _ in range(30)]
        eventually(Sandbox.list)
        daemon.kill(signal.SIGTERM)
        daemon.start()
        assert {create.result().id for create in creates} == {sandbox.id for sandbox in Sandbox.list()}


def test_a_pool_needs_an_image(daemon):
    with pytest.raises(NotFoundError, match="no image or snapshot 'absent'"):
        Pools().set("absent", 1)
