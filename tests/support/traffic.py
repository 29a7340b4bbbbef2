"""Traffic from inside a sandbox, and what its events say of that."""

from .daemon import eventually
from .world import ECHO_PORT

_CONNECT = """
import errno, socket, sys
for target in sys.argv[1:]:
    host, _, port = target.rpartition(":")
    try:
        with socket.create_connection((host, int(port)), 3) as peer:
            peer.sendall(b"hi ")
            peer.shutdown(socket.SHUT_WR)
            print(peer.makefile().read())
    except socket.gaierror:
        print("unknown")
    except OSError as error:
        print(errno.errorcode.get(error.errno, "timeout"))
"""
# Says each line back, through one connection to an echo server.
_TALK = """
import socket, sys
peer = socket.create_connection((sys.argv[1], int(sys.argv[2])), 20)
for line in sys.stdin.buffer:
    try:
        peer.sendall(line)
        print(peer.recv(100).decode().strip() or "closed", flush=True)
    except OSError as error:
        print(type(error).__name__, flush=True)
"""
REACHED = "hi bye"


def outcomes(sandbox, *hosts, port=ECHO_PORT):
    """For each host, REACHED, `unknown` for a name that does not resolve, or the name of the error."""
    done = sandbox.run(["python3", "-S", "-c", _CONNECT, *(f"{host}:{port}" for host in hosts)])
    assert done.exit_code == 0, done.stderr
    return done.stdout.splitlines()


def curl(sandbox, *arguments):
    done = sandbox.run(["curl", "--silent", "--show-error", "--max-time", "20", *arguments])
    return done.stdout + done.stderr


def refusals(sandbox, count=1):
    def found():
        messages = [event.message for event in sandbox.history() if event.type == "refused"]
        return len(messages) >= count and messages

    return eventually(found)


class Conversation:
    def __init__(self, sandbox, host, port=ECHO_PORT):
        self._process = sandbox.start(["python3", "-S", "-c", _TALK, host, str(port)])
        self._offset = 0
        assert self.say("ready") == "ready"

    def say(self, word):
        self._process.write(f"{word}\n")
        heard = b""
        for chunk in self._process.output(self._offset):
            if (heard := heard + chunk.data).endswith(b"\n"):
                break
        self._offset += len(heard)
        return heard.decode().strip()
