"""The agent's ends of the daemon's connections.

A snapshot cuts every TCP connection. So before one, each that has a call on it is *suspended*: both ends stop sending,
and read all that the other has sent. Afterwards it goes on over a new one, and the call never knows.
"""

import contextlib
import io
import socket
import threading
from collections.abc import Iterator

from .framing import HEADER, Kind, parse_header

_ACCEPT_SECONDS = 2.0


class Disconnected(Exception):
    """Not an OSError, so that it is never mistaken for the failure of a file operation."""


class HandedOver(Exception):
    """Other threads go on with the connection, and close it."""


class Connection:
    def __init__(self, peer: socket.socket) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.authentic = False
        self.closed = threading.Event()
        self._peer, self._reader = peer, peer.makefile("rb")
        self._reading = threading.Lock()
        self._drained = io.BytesIO()
        self._suspended = False
        self._moved = threading.Condition()

    def receive(self) -> tuple[Kind, bytearray]:
        kind, length = self._header()
        self._fill(memoryview(payload := bytearray(length)))
        return kind, payload

    def body(self) -> Iterator[memoryview]:
        """The request's body. Each piece is valid only until the next is asked for."""
        buffer = memoryview(bytearray())
        while True:
            kind, length = self._header()
            if kind == Kind.END:
                return
            if length > len(buffer):
                buffer = memoryview(bytearray(length))
            self._fill(buffer[:length])
            yield buffer[:length]

    def send(self, frames: bytes | memoryview) -> None:
        rest = memoryview(frames)
        while rest:
            peer = self._peer
            try:
                rest = rest[peer.send(rest) :]
            except OSError:
                self._await_successor(peer)

    @property
    def own_address(self) -> str:
        return str(self._peer.getsockname()[0])

    def send_data(self, data: bytes | memoryview) -> None:
        self.send(HEADER.pack(Kind.DATA, len(data)))
        self.send(data)

    def stop_sending(self) -> None:
        """The daemon answers by doing the same."""
        self._suspended = True
        with contextlib.suppress(OSError):
            self._peer.shutdown(socket.SHUT_WR)

    def drain(self) -> None:
        with self._reading:
            try:
                self._drained = io.BytesIO(self._drained.read() + self._reader.read())
            except (OSError, ValueError):  # Bytes may be missing, so it cannot go on.
                self.abandon()

    def abandon(self) -> None:
        with self._moved:
            self._suspended = False
            self._moved.notify_all()

    def swap(self, successor: "Connection") -> bool:
        """Goes on over the socket of `successor`, which gets the old one to close. False if it was abandoned."""
        with self._reading, self._moved:
            if not self._suspended:
                return False
            self._peer, successor._peer = successor._peer, self._peer
            self._reader, successor._reader = successor._reader, self._reader
            self.authentic, self._suspended = True, False
            self._moved.notify_all()
        return True

    def close(self) -> None:
        self.abandon()
        self._reader.close()
        self._peer.close()
        self.closed.set()

    def _header(self) -> tuple[Kind, int]:
        self._fill(memoryview(header := bytearray(HEADER.size)))
        return parse_header(header)

    def _fill(self, rest: memoryview) -> None:
        while rest:
            with self._reading:
                peer = self._peer
                try:
                    size = self._drained.readinto(rest) or self._reader.readinto(rest)
                except OSError:
                    size = 0
                    if not self._suspended:
                        raise Disconnected from None
            if not size:
                self._await_successor(peer)
            rest = rest[size:]

    def _await_successor(self, ended: socket.socket) -> None:
        with self._moved:
            self._moved.wait_for(lambda: not self._suspended or self._peer is not ended)
            if self._peer is ended:
                raise Disconnected


class Connections:
    """Both ends know a connection by its port at the daemon's."""

    def __init__(self) -> None:
        self._open: dict[int, Connection] = {}
        self._suspended: dict[int, Connection] = {}
        self._accepted = threading.Condition()

    def add(self, port: int, connection: Connection) -> None:
        with self._accepted:
            self._open[port] = connection
            self._accepted.notify_all()

    def close(self, connection: Connection) -> None:
        with self._accepted:
            self._open = {port: other for port, other in self._open.items() if other is not connection}
        connection.close()

    def suspend(self, ports: list[int]) -> None:
        with self._accepted:
            # The daemon does not wait for a connection to be accepted, or to rejoin after the last snapshot.
            self._accepted.wait_for(lambda: not self._suspended and self._open.keys() >= set(ports), _ACCEPT_SECONDS)
            self.abandon([])
            self._suspended = {port: self._open.pop(port) for port in ports if port in self._open}
            chosen = list(self._suspended.values())
        for connection in chosen:
            connection.stop_sending()
        for connection in chosen:
            connection.drain()

    def abandon(self, keep: list[int]) -> list[Connection]:
        """Ends the calls on the suspended connections that are not coming back."""
        with self._accepted:
            abandoned = [self._suspended.pop(port) for port in self._suspended.keys() - set(keep)]
        for connection in abandoned:
            connection.abandon()
        return abandoned

    def rejoin(self, port: int, successor: Connection) -> None:
        with self._accepted:
            if (suspended := self._suspended.pop(port, None)) and suspended.swap(successor):
                self._open = {p: suspended if c is successor else c for p, c in self._open.items()}
            self._accepted.notify_all()
