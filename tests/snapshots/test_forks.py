import json
import time

import pytest
from support import runtime
from support.daemon import eventually
from support.memory import remember, start_keeper

from hutch import HostFullError, Sandbox, Snapshot

pytestmark = pytest.mark.slow
UDP = """
import socket, sys
mapped = "::ffff:" if sys.argv[1] == "dual" else ""
asking = socket.socket(socket.AF_INET6 if mapped else socket.AF_INET, socket.SOCK_DGRAM)
asking.connect((mapped + "198.18.0.1", 53))
print(flush=True)
print(input())
"""


def test_each_fork_is_its_own_and_can_be_forked_again(daemon):
    source = Sandbox.create(name="source", tags={"a": "1"}, env={"KEPT": "yes"}, memory="512M", ttl="1h")
    start_keeper(source)
    source.run("echo '10.1.1.1 mine' >>/etc/hosts; echo shared >/dev/shm/file")
    remember(source, "common")
    forks = source.fork(3, tags={"b": "2"}, env={"ADDED": "too"}, memory=None if runtime.MICROVM else "600M")
    everyone = [source, *forks, *forks[0].fork()]
    for number, each in enumerate(everyone):
        remember(each, number)
    assert [remember(each) for each in everyone] == [(["common", str(number)],) * 2 for number in range(5)]
    assert len(set(map(daemon.address_of, everyone))) == 5
    for unique in ("head -c 16 /dev/urandom | md5sum", "cat /proc/sys/kernel/random/boot_id"):
        assert len({each.run(unique).stdout for each in everyone}) == 5
    for fork in forks:
        info = fork.info()
        assert (info.forked_from, info.name, info.tags, info.ttl) == (source.id, None, {"a": "1", "b": "2"}, 3600)
        assert json.loads(fork.files.read("/run/hutch/metadata.json"))["id"] == fork.id
        assert fork.run("echo $KEPT $ADDED $(hostname) $(cat /dev/shm/file)").stdout == f"yes too {fork.id} shared\n"
        assert fork.files.read("/etc/hosts").decode().endswith(f"10.1.1.1 mine\n127.0.1.1 {fork.id}\n")
        assert len(fork.run("hostname -I").stdout.split()) == 1
        assert runtime.MICROVM or "614400 kB" in fork.run("head -1 /proc/meminfo").stdout
    assert source.run("echo $ADDED").stdout == "\n"


def test_a_forks_clock_is_current(sandbox):
    snapshot = sandbox.snapshot()
    time.sleep(1)
    (fork,) = snapshot.fork()
    before = time.time()
    assert before - 0.05 < float(fork.run("date +%s.%N").stdout) < time.time() + 0.05


def test_a_paused_sandbox_is_forked_and_snapshotted_without_waking(sandbox):
    start_keeper(sandbox)
    remember(sandbox, "kept")
    sandbox.pause()
    copies = [*sandbox.fork(), *sandbox.snapshot().fork()]
    assert sandbox.info().state == "paused"
    sandbox.resume()
    assert [remember(each) for each in (sandbox, *copies)] == [(["kept"],) * 2] * 3


def test_a_server_on_the_sandboxs_own_address_still_answers(sandbox):
    address = sandbox.run("hostname -I").stdout.strip()
    sandbox.start(["python3", "-m", "http.server", "--bind", address])
    ask = ["curl", "--silent", "--fail", f"http://{address}:8000"]
    eventually(lambda: sandbox.run(ask).exit_code == 0)
    assert sandbox.fork()[0].fork()[0].run(ask).exit_code == 0


@pytest.mark.parametrize("family", ["ipv4", "dual"])
def test_a_connected_udp_socket_does_not_keep_a_sandbox_from_resuming(sandbox, family):
    process = sandbox.start(["python3", "-c", UDP, family])
    next(process.output())
    for _ in range(2):
        sandbox.pause()
        sandbox.resume()
    process.write("alive\n")
    assert process.wait().stdout == "\nalive\n"


def test_a_retry_makes_no_more_forks(daemon, sandbox):
    def fork(count):
        return daemon.http.post(
            f"/sandboxes/{sandbox.id}/fork", json={"count": count}, headers={"Idempotency-Key": "k"}
        )

    assert fork(2).json() == fork(2).json()
    assert (fork(3).status_code, len(Sandbox.list())) == (409, 3)


def test_a_fork_that_does_not_fit_makes_none(own_daemon):
    daemon = own_daemon("[pool]\nsize = 0\n[capacity]\nmax_sandboxes = 3\nqueue_timeout = 0\n")
    sandbox = Sandbox.create()
    with pytest.raises(HostFullError, match="limit of 3"):
        sandbox.fork(3)
    assert (len(Sandbox.list(destroyed=True)), daemon.debris()) == (1, [])
    assert (sandbox.info().head, len(sandbox.history()), Snapshot.list(deleted=True)) == (None, 1, [])
    assert len(sandbox.fork(2)) == 2
