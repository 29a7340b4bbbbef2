import pytest

# On loopback alone. 7 echoes, and says `bye` after the client's end. 8 says `first`, ends, and then counts to a file.
SERVERS = """
import pathlib, socket, threading

def echo(peer):
    while data := peer.recv(1 << 16):
        peer.sendall(data)
    peer.sendall(b"bye")

def ends_first(peer):
    peer.sendall(b"first")
    peer.shutdown(socket.SHUT_WR)
    pathlib.Path("/tmp/heard").write_text(str(len(peer.makefile("rb").read())))

def serve(handle, listener):
    def run(peer):
        with peer:
            handle(peer)
    while True:
        threading.Thread(target=run, args=[listener.accept()[0]]).start()

for handle, listener in [
    (echo, socket.create_server(("127.0.0.1", 7), backlog=512)),
    (ends_first, socket.create_server(("::1", 8), family=socket.AF_INET6)),
]:
    threading.Thread(target=serve, args=[handle, listener]).start()
print("ready", flush=True)
"""


@pytest.fixture
def serving(sandbox):
    assert next(sandbox.start(["python3", "-S", "-c", SERVERS]).output()).data.startswith(b"ready")
    return sandbox
