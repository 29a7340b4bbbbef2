import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from support import runtime
from support.daemon import eventually
from support.memory import remember, start_keeper

from hutch import DamagedError, HostFullError, NotRunningError, PausedError, Sandbox

pytestmark = pytest.mark.slow
FULL_BACKLOG = """
import socket, threading, time
server = socket.create_server(("127.0.0.1", 9000), backlog=1)
send = lambda number: socket.create_connection(("127.0.0.1", 9000)).sendall(b"%d" % number)
for number in range(4):
    threading.Thread(target=send, args=[number]).start()
    time.sleep(.02)
print(flush=True)
input()
print(*sorted(server.accept()[0].recv(1).decode() for _ in range(4)))
"""


MANY_CONNECTIONS = """
import socket
server = socket.create_server(("127.0.0.1", 9000))
while True:
    for _ in range(1500):
        client = socket.create_connection(("127.0.0.1", 9000), timeout=20)
        server.accept()[0].close()
        client.recv(1)
        client.close()
    print(input("done"))
"""


def events(sandbox):
    return [event.type for event in sandbox.history()]


def test_a_paused_sandbox_keeps_its_id_and_holds_nothing(daemon, sandbox):
    start_keeper(sandbox)
    remember(sandbox, "kept")
    assert sandbox.pause().state == sandbox.pause().state == "paused"
    daemon.assert_holds_only_its_pool()
    for call in (lambda: sandbox.run("true"), lambda: sandbox.files.read("values"), sandbox.processes):
        with pytest.raises(PausedError, match="Resume it first"):
            call()
    assert sandbox.resume().state == sandbox.resume().state == "running"
    assert remember(sandbox) == (["kept"],) * 2
    assert sandbox.run("hostname").stdout == f"{sandbox.id}\n"
    assert events(sandbox) == ["created", "paused", "resumed"]


def test_destroying_a_paused_sandbox_ends_the_calls_that_wait_for_it(daemon, sandbox):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(sandbox.run, "sleep 600")
        eventually(sandbox.processes)
        sandbox.pause()
        sandbox.destroy()
        with pytest.raises(NotRunningError, match="destroyed"):
            running.result(5)
    assert not list(daemon.home.glob("snapshots/*"))


@pytest.mark.timeout(400)
def test_two_hundred_rounds_keep_every_write(daemon, sandbox):
    start_keeper(sandbox)
    rounds = 20 if runtime.IN_EMULATED_HOST else 200  # Each takes an emulated host some ten seconds.
    for number in range(rounds):
        remember(sandbox, number)
        if number % 50 == 10:
            daemon.restart()
        sandbox.pause()
        if number % 50 == 15:
            daemon.restart()
        sandbox.resume()
    assert remember(sandbox) == ([str(number) for number in range(rounds)],) * 2
    assert len(sandbox.run("hostname -I").stdout.split()) == 1


def test_a_command_is_followed_through_a_pause_and_a_restart(daemon, sandbox):
    with ThreadPoolExecutor() as threads:
        running = threads.submit(sandbox.run, "until [ -e go ]; do sleep .05; done; echo once >>count; cat count")
        eventually(sandbox.processes)
        sandbox.pause()
        daemon.restart()
        time.sleep(0.5)
        sandbox.resume()
        sandbox.files.write("go", "")
        assert running.result().stdout == "once\n"


def test_an_idle_sandbox_pauses_and_wakes_but_a_busy_one_does_not(daemon):
    def create():
        return Sandbox.create(idle_pause=1, cpus=0.3)

    start_keeper(idle := create())
    remember(idle, "kept")
    (spinning := create()).start("while :; do :; done")
    (printing := create()).start(
        ["python3", "-uc", "import time\nwhile True: time.sleep(.4); open('log', 'a').write('x')"]
    )
    waited_for = create()
    assert waited_for.run("sleep 4").exit_code == 0
    assert [events(each) for each in (spinning, printing, waited_for)] == [["created"]] * 3
    assert (idle.info().state, idle.last_seen.paused_by) == ("paused", "idle")
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(remember, [idle] * 3)) == [(["kept"],) * 2] * 3
    assert events(idle) == ["created", "paused", "resumed"]
    eventually(lambda: idle.info().state == "paused")
    idle.pause()
    with pytest.raises(PausedError):
        idle.run("true")


def test_an_expiring_ttl_can_pause_and_then_starts_again(daemon):
    sandbox = Sandbox.create(ttl=0.7 * runtime.PACE, on_expiry="pause")
    remember(sandbox, "kept")
    eventually(lambda: sandbox.info().state == "paused")
    with pytest.raises(PausedError, match="time to live"):
        sandbox.run("true")
    assert sandbox.resume().expires_at
    eventually(lambda: sandbox.info().state == "paused")
    assert (sandbox.resume(ttl="1h").ttl, remember(sandbox)[0]) == (3600, ["kept"])


def test_a_ttl_that_ends_again_during_the_pause_still_starts_again(daemon):
    sandbox = Sandbox.create(ttl=0.2, on_expiry="pause")
    eventually(lambda: sandbox.info().state == "paused")
    sandbox.extend(runtime.PACE)
    time.sleep(1.1 * runtime.PACE)
    assert sandbox.resume().expires_at > datetime.now(UTC)


def test_connections_that_wait_for_a_full_backlog_are_made_afterwards(sandbox):
    process = sandbox.start(["python3", "-c", FULL_BACKLOG])
    next(process.output())
    sandbox.pause()
    sandbox.resume()
    process.write("\n")
    assert process.wait(30 * runtime.PACE).stdout.split() == list("0123")


def test_connections_that_have_closed_stall_no_new_ones_afterwards(sandbox):
    process = sandbox.start(["python3", "-c", MANY_CONNECTIONS])
    output = process.output()
    assert next(output).text == "done"
    sandbox.pause()
    sandbox.resume()
    process.write("\n")
    assert "done" in next(chunk.text for chunk in output if chunk.text.strip())


def test_a_ttl_that_destroys_does_so_while_paused(daemon):
    sandbox = Sandbox.create(ttl=0.7 * runtime.PACE)
    sandbox.pause()
    eventually(lambda: sandbox.info().state == "destroyed")


def test_a_damaged_pause_is_named_and_a_restore_is_the_way_out(daemon, sandbox):
    snapshot = sandbox.snapshot()
    sandbox.pause()
    (pages,) = [path for path in daemon.home.glob(f"snapshots/*/{runtime.SAVED}") if path.parent.name != snapshot.id]
    pages.write_bytes(b"")
    with pytest.raises(DamagedError, match=f"saved state of sandbox {sandbox.id}"):
        sandbox.resume()
    assert (sandbox.info().state, sandbox.restore(snapshot).state) == ("paused", "running")


def test_a_pause_makes_room_and_a_resume_needs_it(own_daemon):
    own_daemon("[pool]\nsize = 0\n[capacity]\nmax_sandboxes = 1\nqueue_timeout = 0\n")
    first = Sandbox.create()
    first.pause()
    with Sandbox.create(), pytest.raises(HostFullError):
        first.resume()
    assert first.resume().state == "running"


def test_shutdown_pauses_everything_and_sigterm_nothing(own_daemon):
    daemon = own_daemon("")
    working, idle, paused = (Sandbox.create() for _ in range(3))
    start_keeper(working)
    for sandbox in (working, idle, paused):
        remember(sandbox, "kept")
    paused.pause()
    daemon.kill(signal.SIGTERM)
    daemon.start()
    assert [each.info().state for each in (working, idle)] == ["running"] * 2
    assert "paused: 2" in daemon.cli("shutdown").stderr
    eventually(lambda: not any(daemon.holdings().values()))
    assert not (daemon.home / "network").exists()
    daemon.start()
    eventually(lambda: working.info().state == "running")
    assert [each.info().paused_by for each in (idle, paused)] == ["shutdown", "request"]
    assert (remember(working), remember(idle)) == ((["kept"],) * 2, (["kept"], None))


def test_a_shutdown_that_cannot_pause_everything_stops_nothing(small_host_disk, own_daemon):
    daemon = own_daemon('[pool]\nsize = 0\n[capacity]\ndisk_reserve = "600M"\n', parent=small_host_disk)
    small, large = Sandbox.create(), Sandbox.create(name="large")
    start_keeper(small)
    large.run("head -c 400M /dev/urandom >/dev/shm/big")
    refused = daemon.cli("shutdown")
    assert refused.returncode == 125
    assert "large: The host is full" in refused.stderr
    eventually(lambda: [each.info().state for each in (small, large)] == ["running"] * 2)
    assert Sandbox.create().run("true").exit_code == 0
