"""Ports and volumes, which have no targets."""

import socket
import time
from collections.abc import Iterator
from functools import partial
from urllib.parse import urlsplit

from hutch import Sandbox, Volumes

from .baselines import PlainGvisor
from .figures import percentiles, timed

_SERVER = r"""
import socket
def answer(peer):
    with peer:
        size = int(peer.recv(1 << 16).split()[1][1:])
        peer.sendall(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % size)
        for _ in range(size >> 20):
            peer.sendall(piece)
piece, listener = bytes(1 << 20), socket.create_server(("127.0.0.1", 80))
print(flush=True)
while True:
    answer(listener.accept()[0])
"""
_SMALL_FILES = "mkdir $0/d; cd $0/d; for n in {1..2000}; do echo $n >$n; done; cat * >/dev/null; rm -r $0/d"
_LARGE_FILE = "dd if=/dev/zero of=$0/f bs=1M count=256 status=none; rm $0/f"


def ports_and_volumes(plain: PlainGvisor, scale: int) -> Iterator[str]:
    size = 256 * scale << 20
    with Sandbox.create() as sandbox, sandbox.forward(80) as forward:
        next(sandbox.start(["python3", "-c", _SERVER]).output())
        preview = urlsplit(sandbox.preview(80).url)
        for way, port in (("a forward", forward.port), ("a preview", preview.port or 0)):
            for title, length, count in (("A connection and a request", 0, 100), (f"{size >> 20} MiB", size, 5)):
                samples = [timed(partial(_fetch, port, preview.netloc, length)) for _ in range(count)]
                yield f"{title} through {way}: {percentiles(samples)}"
    Volumes().create("bench")
    starts = []
    for _ in range(20):
        started = time.perf_counter()
        with Sandbox.create(volumes={"/volume": "bench"}) as sandbox:
            assert sandbox.run(["/bin/true"]).exit_code == 0
            starts.append((time.perf_counter() - started) * 1000)
    yield f"Create with a volume, then /bin/true: {percentiles(starts)}"
    with Sandbox.create(volumes={"/volume": "bench"}) as sandbox:
        for title, script in (("2,000 small files", _SMALL_FILES), ("Writing 256 MiB", _LARGE_FILE)):
            for place in ("/volume", "/workspace"):
                samples = [timed(partial(sandbox.run, ["bash", "-ec", script, place])) for _ in range(5)]
                yield f"{title} in {place}: {percentiles(samples)}"
    Volumes().remove("bench")


def _fetch(port: int, host: str, size: int) -> None:
    with socket.create_connection(("127.0.0.1", port)) as peer:
        peer.sendall(f"GET /{size} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode())
        buffer, received = bytearray(1 << 20), 0
        while count := peer.recv_into(buffer):
            received += count
    assert received > size
