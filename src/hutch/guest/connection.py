"""The agent's end of one connection from the daemon."""

import socket
from collections.abc import Iterator

from .framing import HEADER, Kind, parse_header


class Disconnected(Exception):
    """Not an OSError, so that it is never mistaken for the failure of a file operation."""


class Connection:
    def __init__(self, peer: socket.socket) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._peer = peer
        self._reader = peer.makefile("rb")

    def receive(self) -> tuple[Kind, bytes]:
        kind, length = parse_header(self._read(HEADER.size))
        return kind, self._read(length)

    def body(self) -> Iterator[memoryview]:
        """The request's body. Each piece is valid only until the next is asked for."""
        buffer = memoryview(bytearray())
        while True:
            kind, length = parse_header(self._read(HEADER.size))
            if kind == Kind.END:
                return
            if length > len(buffer):
                buffer = memoryview(bytearray(length))
            try:
                if self._reader.readinto(buffer[:length]) < length:
                    raise Disconnected
            except OSError as error:
                raise Disconnected from error
            yield buffer[:length]

    def send(self, frames: bytes | memoryview) -> None:
        try:
            self._peer.sendall(frames)
        except OSError as error:
            raise Disconnected from error

    def send_data(self, data: bytes | memoryview) -> None:
        self.send(HEADER.pack(Kind.DATA, len(data)))
        self.send(data)

    def close(self) -> None:
        self._reader.close()
        self._peer.close()

    def _read(self, length: int) -> bytes:
        try:
            data = self._reader.read(length)
        except OSError as error:
            raise Disconnected from error
        if len(data) < length:
            raise Disconnected
        return data
