"""Mounts volumes through FUSE, and passes the kernel's requests to their servers on the host."""

import contextlib
import errno
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator
from glob import iglob

from .. import system
from ..refusal import Refusal

LARGEST_WRITE = 1 << 20
LONGEST_MESSAGE = LARGEST_WRITE + 4096
# How long the guest's kernel trusts what it has been told about a name or a file.
TRUSTED_SECONDS = 0.25
_REQUEST, _REPLY = struct.Struct("=IIQ"), struct.Struct("=IiQ")
_UNANSWERED = (2, 36, 42)  # Forgetting and interrupting. The server keeps nothing, and does one thing at a time.
_READ_ONLY = 1
# A server takes only connections from these, which only root can use.
PRIVILEGED_PORTS = range(1, 20)


class _Relay:
    """One request at a time, so that between two of them a save loses nothing."""

    def __init__(self, device: int, server: tuple[str, int]) -> None:
        self.turn = threading.Lock()
        self.answered_at = 0.0
        self._kernel, self._server = open(device, "r+b", buffering=0), server  # noqa: SIM115
        self._peer: socket.socket | None = None
        self._buffer = memoryview(bytearray(LONGEST_MESSAGE))

    def run(self) -> None:
        with self._kernel, contextlib.suppress(OSError):  # It has been unmounted.
            while size := self._kernel.readinto(self._buffer):
                _, operation, number = _REQUEST.unpack_from(self._buffer)
                if operation in _UNANSWERED:
                    continue
                with self.turn:
                    try:
                        reply: bytes | memoryview = self._exchange(size)
                    except OSError:
                        self.hang_up()
                        reply = _REPLY.pack(_REPLY.size, -errno.EIO, number)
                    with contextlib.suppress(OSError):  # Its caller has been killed.
                        self._kernel.write(reply)
                    self.answered_at = time.monotonic()
        self.hang_up()

    def hang_up(self) -> None:
        if self._peer:
            self._peer.close()
        self._peer = None

    def _exchange(self, size: int) -> memoryview:
        peer = self._peer = self._peer or self._connect()
        peer.sendall(self._buffer[:size])
        return receive(peer, self._buffer)

    def _connect(self) -> socket.socket:
        for port in PRIVILEGED_PORTS:
            (peer := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Volumes share one.
            try:
                peer.bind(("", port))
                peer.connect(self._server)
            except OSError as error:
                peer.close()
                if error.errno == errno.EADDRINUSE:
                    continue
                raise
            tune(peer)
            return peer
        raise OSError(errno.EADDRINUSE, "no privileged port is free")


def tune(peer: socket.socket) -> None:
    """It is reset when it is closed. One that lingered would keep its port, or a dead machine's network namespace."""
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def receive(peer: socket.socket, buffer: memoryview) -> memoryview:
    """One message of FUSE's, which starts with its length. No other can be on its way yet."""
    have = 0
    while have < 4 or have < int.from_bytes(buffer[:4], "little"):
        if have == len(buffer) or not (more := peer.recv_into(buffer[have:])):
            raise ConnectionError
        have += more
    return buffer[:have]


class Volumes:
    def __init__(self) -> None:
        self._relays: dict[str, _Relay] = {}
        self._suspended = False

    def mount(self, path: str, read_only: bool, address: str, port: int) -> None:
        os.makedirs(path, exist_ok=True)
        device = os.open("/dev/fuse", os.O_RDWR)
        options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other,default_permissions"
        system.mount(
            "volume", path := os.path.realpath(path), "fuse", system.NOSUID_NODEV | _READ_ONLY * read_only, options
        )
        self._relays[path] = relay = _Relay(device, (address, port))
        threading.Thread(target=relay.run, daemon=True).start()

    def refuse_deleted_files(self) -> None:
        """A server keeps those for as long as it runs, and a restored guest gets another server."""
        for _, path in self._uses("fd/*", "map_files/*", "cwd"):
            if path != (name := path.removesuffix(" (deleted)")):
                raise Refusal("conflict", f"a process still uses {name!r:.200}, which was deleted from a volume")

    def write_out(self) -> None:
        """All writes reach a server at once, but for those to a mapping."""
        for link in {path: link for link, path in self._uses("map_files/*")}.values():
            with contextlib.suppress(OSError), open(link, "rb") as mapped:
                os.fsync(mapped.fileno())

    def _uses(self, *kinds: str) -> Iterator[tuple[str, str]]:
        """The links in /proc to what processes use of the volumes, each with its path."""
        for link in (link for kind in kinds if self._relays for link in iglob(f"/proc/[0-9]*/{kind}")):
            with contextlib.suppress(OSError):
                if (path := os.readlink(link)).startswith(tuple(f"{mount}/" for mount in self._relays)):
                    yield link, path

    def suspend(self) -> None:
        if not self._suspended:
            self._suspended = True
            for relay in self._relays.values():
                relay.turn.acquire()
                relay.hang_up()

    def resume(self, restored: bool = False) -> None:
        """The volumes of one that is `restored` may have changed, so what its kernel knows of them has to expire."""
        if self._suspended:
            self._suspended = False
            for relay in self._relays.values():
                time.sleep(max(relay.answered_at + 1.1 * TRUSTED_SECONDS - time.monotonic(), 0) * restored)
                relay.turn.release()
