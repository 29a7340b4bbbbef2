import asyncio
import json
import random
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemon import HUTCH, eventually

from hutch import AsyncSandbox, AuthError, ConflictError, InvalidError, NotRunningError, Sandbox


def connect(link):
    return socket.create_connection((link.host, link.port), 30)


def echoed(link, data):
    with connect(link) as peer, ThreadPoolExecutor(1) as thread:
        heard = thread.submit(peer.makefile("rb").read)
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        return heard.result()


@pytest.mark.slow
def test_many_connections_at_once_byte_for_byte(serving):
    payloads = [random.Random(seed).randbytes(size) for seed, size in enumerate([0, 1, 6 << 20, *[50_000] * 60])]
    with serving.forward(7) as link, ThreadPoolExecutor(len(payloads)) as threads:
        assert list(threads.map(lambda data: echoed(link, data) == data + b"bye", payloads)) == [True] * len(payloads)


@pytest.mark.sample
def test_the_guest_may_end_its_half_first(serving):
    with serving.forward(8) as link, connect(link) as peer:
        assert peer.makefile("rb").read() == b"first"
        peer.sendall(bytes(3 << 20))
        peer.close()
        eventually(lambda: serving.run("cat /tmp/heard").stdout == str(3 << 20))


@pytest.mark.slow
def test_open_connections_take_none_of_the_sandboxs_limits(daemon):
    sandbox = Sandbox.create(processes=32)
    hold = "import socket; s = socket.create_server(('', 7), backlog=999); print(flush=True); "
    hold += "held = [(p, p.send(b'.')) for p, _ in iter(s.accept, 0)]"
    next(sandbox.start(["python3", "-S", "-c", hold]).output())
    with sandbox.forward(7) as link:
        peers = [connect(link) for _ in range(300)]
        assert {peer.recv(1) for peer in peers} == {b"."}
        assert sandbox.run("echo room | cat").stdout == "room\n"
    for peer in peers:
        with peer, pytest.raises(ConnectionResetError):
            peer.recv(1)


@pytest.mark.slow
def test_a_connection_lasts_through_a_snapshot_and_a_pause_and_the_port_through_a_restart(daemon, serving):
    data = random.Random(0).randbytes(30 << 20)
    with serving.forward(7) as link, ThreadPoolExecutor(1) as thread:
        with connect(link) as idle:
            busy = thread.submit(echoed, link, data)
            idle.sendall(b"one")
            assert idle.recv(9) == b"one"
            serving.snapshot()
            serving.pause()
            idle.sendall(b"two")
            serving.resume()
            assert idle.recv(9) == b"two"
            assert busy.result() == data + b"bye"
            daemon.restart()
            with pytest.raises(ConnectionResetError):
                idle.recv(9)
        assert echoed(link, b"three") == b"threebye"


@pytest.mark.slow
def test_a_half_closed_connection_ends_with_its_forward(daemon):
    sandbox = Sandbox.create(idle_pause=1)
    hold = "import socket; s = socket.create_server(('', 7)); print(flush=True); p, _ = s.accept(); p.recv(1); "
    output = sandbox.start(["python3", "-S", "-c", hold + "print(flush=True); input()"]).output()
    next(output)
    with sandbox.forward(7) as link, connect(link) as peer:
        peer.shutdown(socket.SHUT_WR)
        next(output)
    output.close()
    eventually(lambda: sandbox.info().state == "paused")


@pytest.mark.slow
def test_what_cannot_work_says_why(daemon, sandbox):
    errors = []
    with sandbox.forward(9, on_error=errors.append) as link:
        with connect(link) as peer, pytest.raises(ConnectionResetError):
            peer.recv(1)
        assert "on port 9" in str(eventually(lambda: errors)[0])
        with pytest.raises(ConflictError, match="Address already in use"):
            sandbox.forward(9, link.port)
        with pytest.raises(InvalidError, match="not a port"):
            sandbox.forward(70000)
        sandbox.destroy()
        with pytest.raises(NotRunningError, match="destroyed"):
            link.wait()


def test_over_tcp_with_the_asynchronous_client(daemon, serving):
    url, token = daemon.status()["url"], (daemon.home / "token").read_text()

    async def main():
        async with await (await AsyncSandbox.get(serving.id, url=url, token=token)).forward(7) as link:
            return echoed(link, b"async")  # Blocks this loop, which is not the forward's.

    assert asyncio.run(main()) == b"asyncbye"
    with pytest.raises(AuthError):
        Sandbox.get(serving.id, url=url, token="wrong")
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), 10) as peer:
        upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n"
        key = "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
        peer.sendall(f"GET /api/v1/sandboxes/{serving.id}/ports/7 HTTP/1.1\r\nHost: x\r\n{upgrade}{key}\r\n".encode())
        assert peer.recv(12) == b"HTTP/1.1 401"


def test_the_command_line(daemon, serving):
    command = [HUTCH, "forward", serving.id, "0:7", "0:8", "--json"]
    with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as client:
        try:
            ends = [(each["host"], each["port"]) for each in json.loads(client.stdout.readline())]
            with socket.create_connection(ends[1], 10) as peer:
                assert peer.recv(9) == b"first"
        finally:
            client.terminate()
    assert client.returncode == 130
