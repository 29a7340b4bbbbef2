import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually, kill_and_wait
from support.programs import index_for_guests

from hutch import ConflictError, InvalidError, NotFoundError, NotRunningError, Sandbox


def test_a_sandbox_is_found_by_id_name_and_prefix(daemon):
    sandbox = Sandbox.create(name="web.1", memory="512M", cpus=1)
    for reference in (sandbox.id, "web.1", sandbox.id[:6]):
        assert Sandbox.get(reference).id == sandbox.id
    info = sandbox.info()
    assert (info.state, info.memory, info.cpus, info.disk) == ("running", 512 << 20, 1, 10 << 30)
    for reference in ("absent", sandbox.id[:2]):
        with pytest.raises(NotFoundError):
            Sandbox.get(reference)


def test_listing_filters_by_every_tag_newest_first(daemon):
    first = Sandbox.create(tags={"team": "web", "job": "a=b c"})
    second = Sandbox.create(tags={"team": "web"})
    Sandbox.create(tags={"team": "data"})
    assert [s.id for s in Sandbox.list({"team": "web"})] == [second.id, first.id]
    assert [s.id for s in Sandbox.list(tags={"team": "web", "job": "a=b c"})] == [first.id]
    first.destroy()
    assert Sandbox.list({"job": "a=b c"}) == []
    assert [s.id for s in Sandbox.list({"job": "a=b c"}, destroyed=True)] == [first.id]


def test_a_name_is_taken_until_its_sandbox_is_destroyed(daemon):
    first = Sandbox.create(name="only")
    with pytest.raises(ConflictError, match=first.id):
        Sandbox.create(name="only")
    first.destroy()
    assert Sandbox.get("only").info().state == "destroyed"
    assert Sandbox.create(name="only").id == Sandbox.get("only").id != first.id


def test_racing_get_or_creates_share_one_sandbox(daemon):
    with ThreadPoolExecutor(8) as threads:
        ids = set(threads.map(lambda _: Sandbox.get_or_create("shared").id, range(8)))
    assert ids == {s.id for s in Sandbox.list()}
    assert len(ids) == 1


def test_destroy_ends_calls_under_way_and_can_be_repeated(sandbox):
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(sandbox.run, "sleep 600")
        eventually(sandbox.processes)
        sandbox.destroy()
        with pytest.raises(NotRunningError, match="was destroyed"):
            running.result(10)
    sandbox.destroy()
    with pytest.raises(NotRunningError):
        sandbox.files.read("/etc/hostname")
    with pytest.raises(NotRunningError):
        sandbox.extend(60)


@pytest.mark.slow
def test_a_sandbox_that_is_starting_can_be_destroyed(own_daemon):
    daemon = own_daemon()
    with ThreadPoolExecutor(1) as threads:
        creating = threads.submit(Sandbox.create, name="slow")
        eventually(lambda: daemon.http.get("/sandboxes").json()["sandboxes"])
        Sandbox.get("slow").destroy()
        assert creating.result().info().state == "destroyed"
    daemon.assert_holds_only_its_pool()


@pytest.mark.slow
def test_a_time_to_live_ends_the_sandbox_unless_it_is_extended(daemon):
    extended, unlimited = Sandbox.create(ttl=2), Sandbox.create(ttl="2s")
    extended.extend(ttl="10m")
    assert unlimited.extend(None).expires_at is None
    doomed = Sandbox.create(ttl=2)
    eventually(lambda: doomed.info().state == "destroyed")
    assert doomed.info().reason == "its time to live ended"
    assert extended.info().state == unlimited.info().state == "running"
    extended.destroy()
    assert [event.type for event in extended.history()] == ["created", "extended", "destroyed"]


@pytest.mark.slow
def test_an_extension_at_the_last_moment_either_holds_or_is_refused(daemon):
    extended = []
    for milliseconds in range(8):
        sandbox = Sandbox.create()
        time.sleep(max(sandbox.extend(0.05).expires_at.timestamp() - time.time() - milliseconds / 2000, 0))
        with contextlib.suppress(NotRunningError):
            extended.append(sandbox.extend("10m").id)
    time.sleep(0.2)
    assert [sandbox.id for sandbox in Sandbox.list()] == extended[::-1]


@pytest.mark.slow
def test_a_client_that_crashes_leaks_no_sandbox(daemon):
    program = "import hutch, time\nwith hutch.Sandbox.create(name='leased', lease=1): print(flush=True); time.sleep(60)"
    with subprocess.Popen([sys.executable, "-c", program], env=daemon.env, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        time.sleep(2.5)
        assert Sandbox.get("leased").info().state == "running"
        client.kill()
    eventually(lambda: Sandbox.get("leased").info().state == "destroyed")


def test_with_takes_a_lease_and_destroys_at_the_end(daemon):
    with pytest.raises(KeyError), Sandbox.create() as sandbox:
        assert sandbox.info().lease == 60
        raise KeyError
    assert sandbox.info().state == "destroyed"


def test_the_guest_knows_its_identity(daemon):
    sandbox = Sandbox.create(name="known", tags={"ключ": 'va"l$(ue)'})
    metadata = json.loads(sandbox.run("cat /run/hutch/metadata.json", user="user").stdout)
    assert metadata == {"id": sandbox.id, "name": "known", "tags": {"ключ": 'va"l$(ue)'}, "generation": 0}
    assert sandbox.run("hostname; hostname -i").stdout == f"{sandbox.id}\n127.0.1.1\n"


@pytest.mark.slow
def test_the_base_image_has_its_tools(sandbox):
    script = "python3 -V && pip -V && curl -V && git init -q && git status && touch mine && id -un"
    result = sandbox.run(script, user="user")
    assert (result.exit_code, result.stdout.split()[-1]) == (0, "user"), result.stderr
    assert sandbox.run("git status").exit_code == 0


@pytest.mark.slow
def test_pip_upgrades_what_debian_installed(sandbox):
    sandbox.files.upload(index_for_guests("pip", "packaging", "wheel"), "/wheels")
    result = sandbox.run("pip install --no-compile --no-index /wheels/*/*.whl")
    assert result.exit_code == 0, result.stderr
    assert sandbox.run("python3 -c 'import packaging; print(packaging.__file__)'").stdout.startswith("/usr/local/")


@pytest.mark.parametrize("from_inside", [False, True])
def test_a_sandbox_that_dies_is_failed_with_its_reason_and_console(daemon, from_inside):
    sandbox = Sandbox.create(name="fragile")
    sandbox.run("echo first words >/proc/1/fd/2; sleep .2")
    if from_inside:
        with pytest.raises(NotRunningError, match="has failed"):
            sandbox.run(f"echo last words >/proc/1/fd/2; {runtime.SUICIDE}; sleep 60")
    else:
        kill_and_wait(daemon.manifest_of(sandbox)["instance"]["pid"], signal.SIGKILL)
    eventually(lambda: sandbox.info().state == "failed", seconds=1)
    info = sandbox.info()
    panicked = from_inside and runtime.MICROVM
    assert ("kernel stopped" if panicked else "signal 9") in info.reason
    assert ("Kernel panic" in info.console) == panicked
    assert ("last words" in info.console) == from_inside
    assert sandbox.history()[-1].type == "failed"
    assert "first words" in daemon.cli("logs", "fragile").stdout
    daemon.assert_holds_only_its_pool()
    assert Sandbox.get_or_create("fragile").id != sandbox.id
    assert (sandbox.info().state, sandbox.info().reason) == ("destroyed", info.reason)


@pytest.mark.slow
def test_an_idle_sandbox_uses_no_cpu_and_a_sleeping_one_still_wakes(daemon):
    sandbox = Sandbox.create()
    pid = daemon.manifest_of(sandbox)["instance"]["pid"]

    def dozing():
        with open(f"/proc/{pid}/stat") as stat:
            return ") T " in stat.read()

    eventually(dozing)
    sandbox.run("(sleep 1; date +%s.%N >woke) &")
    time.sleep(2)
    asked = time.time()
    assert asked - 2 < float(sandbox.files.read("woke")) < asked
    eventually(dozing)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"memory": "lots"}, "memory: 'lots' is not a size"),
        ({"memory": "1M"}, "memory: must be between 128M"),
        ({"cpus": 0}, "cpus"),
        ({"ttl": -1}, "ttl"),
        ({"name": "a/b"}, "name: must be"),
        ({"name": "0123456789abcdef"}, "not look like an id"),
        ({"env": {"A=B": "c"}}, "must not contain '='"),
        ({"env": {"A": "b\0"}}, "NUL"),
        ({"tags": {"a": "b\n"}}, "printable"),
        ({"runtime": "docker"}, "'gvisor', 'firecracker' or 'qemu'"),
        ({"network": "open"}, "network"),
        ({"memroy": "1G"}, "did you mean 'memory'"),
    ],
)
def test_bad_options_are_refused_and_create_nothing(daemon, options, complaint):
    with pytest.raises(InvalidError, match=complaint):
        Sandbox.create(**options)
    assert Sandbox.list() == []


@pytest.mark.slow
@pytest.mark.gvisor_only("Runtime faults")
def test_a_create_that_fails_leaves_nothing(own_daemon, tmp_path):
    broken = tmp_path / "runsc"
    broken.write_text('#!/bin/sh\n[ "$1" = --version ] && exec echo 20990101\nsleep 600 &\necho no luck >&2; exit 3\n')
    os.chmod(broken, 0o755)
    daemon = own_daemon(f'[pool]\nsize = 0\n[setup]\nrunsc = "{broken}"\n')
    reply = daemon.http.post("/sandboxes", json={"name": "never"})
    assert reply.status_code == 500
    assert "no luck" in reply.json()["detail"]
    assert Sandbox.list(destroyed=True) == []
    daemon.assert_holds_only_its_pool()
