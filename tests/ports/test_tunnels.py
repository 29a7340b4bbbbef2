import contextlib
import socketserver
import subprocess
import threading

import pytest
from support.daemon import HUTCH, eventually
from support.traffic import REACHED, Conversation, outcomes

from hutch import ConflictError, Sandbox

MANY_AT_ONCE = """
import os, socket
from concurrent.futures import ThreadPoolExecutor

def whole(size):
    with socket.create_connection(("localhost", 7), 30) as peer, ThreadPoolExecutor(1) as thread:
        heard = thread.submit(peer.makefile("rb").read)
        peer.sendall(data := os.urandom(size))
        peer.shutdown(socket.SHUT_WR)
        return heard.result() == data + b"bye"

print(set(ThreadPoolExecutor(40).map(whole, [0, 6 << 20, *[50_000] * 38])))
"""


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        with contextlib.suppress(OSError):
            while data := self.request.recv(1 << 16):
                self.request.sendall(data)
            self.request.sendall(b"bye")


class Server(socketserver.ThreadingTCPServer):
    request_queue_size, daemon_threads = 512, True


@pytest.fixture
def echo():
    """Its port, on loopback."""
    with Server(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@pytest.mark.slow
def test_many_connections_at_once_byte_for_byte_with_no_network(sandbox, echo):
    assert sandbox.last_seen.network == "none"
    with sandbox.tunnel(7, echo):
        assert sandbox.run(["python3", "-c", MANY_AT_ONCE]).stdout == "{True}\n"
        assert outcomes(sandbox, "127.0.0.1", "::1") == [REACHED] * 2
    assert outcomes(sandbox, "127.0.0.1") == ["ECONNREFUSED"]


@pytest.mark.slow
def test_it_outlives_a_pause_a_restore_and_a_restart_and_is_not_a_forks(daemon, sandbox, echo):
    with sandbox.tunnel(7, echo):
        talk = Conversation(sandbox, "localhost")
        snapshot = sandbox.snapshot()
        sandbox.pause()
        sandbox.resume()
        assert talk.say("unbroken") == "unbroken"
        assert outcomes(sandbox.fork()[0], "127.0.0.1") == ["ECONNREFUSED"]
        for upset in (lambda: sandbox.restore(snapshot), daemon.restart):
            upset()
            eventually(lambda: outcomes(sandbox, "127.0.0.1") == [REACHED])


@pytest.mark.slow
def test_an_unused_one_lets_the_sandbox_be_idle(daemon, echo):
    sandbox = Sandbox.create(idle_pause=1)
    with sandbox.tunnel(7, echo):
        eventually(lambda: sandbox.info().state == "paused")
        assert outcomes(sandbox, "127.0.0.1") == [REACHED]


def test_what_cannot_work_says_why(serving, echo):
    with pytest.raises(ConflictError, match="Port 7 is in use"):
        serving.tunnel(7, echo)
    errors = []
    with serving.tunnel(70, echo, host="127.0.0.2", on_error=errors.append) as first:
        assert outcomes(serving, "127.0.0.1", port=70) in (["ECONNRESET"], ["ENOTCONN"], ["EPIPE"])
        assert f"Cannot connect to 127.0.0.2:{echo}" in str(eventually(lambda: errors)[0])
        with serving.tunnel(70, echo):
            with pytest.raises(ConflictError, match="Port 70 is in use"):
                first.wait()
            assert outcomes(serving, "127.0.0.1", port=70) == [REACHED]


def test_the_command_line(daemon, sandbox, echo):
    with subprocess.Popen([HUTCH, "tunnel", sandbox.id, f"7:{echo}"], env=daemon.env, stdout=subprocess.PIPE) as client:
        try:
            assert client.stdout.readline().decode() == f"127.0.0.1:7 in the sandbox leads to localhost:{echo}\n"
            assert outcomes(sandbox, "localhost") == [REACHED]
        finally:
            client.terminate()
    assert outcomes(sandbox, "127.0.0.1") == ["ECONNREFUSED"]
