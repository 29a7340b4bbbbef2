"""Two-way streams of bytes, and joining two of them."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import termios
from collections.abc import Coroutine
from typing import Any, Protocol

PIECE = 256 << 10
_DELIVERY_CHECKS, _DELIVERY_CHECK_SECONDS = 100, 0.01


class Wire(Protocol):
    """Every method raises OSError once it is broken."""

    async def receive(self) -> bytes:
        """Nothing, once the other end has finished. Cancelling it loses no byte."""

    async def send(self, data: bytes) -> None: ...

    async def finish(self) -> None:
        """Ends this direction alone."""


class SocketWire:
    """Leaving its block closes it: with a reset, unless it has been finished. So no cut stream passes for whole."""

    def __init__(self, peer: socket.socket, buffer: int | None = None) -> None:
        """Without a size for its `buffer`s, the kernel lets them grow to megabytes."""
        peer.setblocking(False)
        for option in (socket.SO_RCVBUF, socket.SO_SNDBUF) if buffer else ():
            peer.setsockopt(socket.SOL_SOCKET, option, buffer or 0)
        with contextlib.suppress(OSError):  # It is already broken.
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket, self._loop = peer, asyncio.get_running_loop()
        self.exhausted = False
        self._piece, self._finished = min(buffer or PIECE, PIECE), False

    async def receive(self) -> bytes:
        await asyncio.sleep(0)  # A flood must not hold the loop.
        while True:  # Not the loop's sock_recv, which loses what it has read if it is cancelled just then.
            with contextlib.suppress(BlockingIOError):
                self.exhausted = not (data := self._socket.recv(self._piece))
                return data
            self._loop.add_reader(fd := self._socket.fileno(), (readable := asyncio.Event()).set)
            try:
                await readable.wait()
            finally:
                self._loop.remove_reader(fd)

    async def send(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def finish(self) -> None:
        self._finished = True
        self._socket.shutdown(socket.SHUT_WR)

    async def __aenter__(self) -> SocketWire:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with self._socket, contextlib.suppress(OSError):
            if not self._finished:
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                if kind is not asyncio.CancelledError:
                    await self._deliver()

    async def _deliver(self) -> None:
        """A reset would drop what is still unsent, which may say why."""
        for _ in range(_DELIVERY_CHECKS):
            self._socket.getpeername()  # Raises once the connection has gone.
            if not any(fcntl.ioctl(self._socket, termios.TIOCOUTQ, bytes(4))):
                return
            await asyncio.sleep(_DELIVERY_CHECK_SECONDS)


class Replayed:
    """A wire that first gives again what has been read from it."""

    def __init__(self, wire: Wire, read: bytes) -> None:
        self._wire, self._read = wire, read
        self.send, self.finish = wire.send, wire.finish

    async def receive(self) -> bytes:
        data, self._read = self._read, b""
        return data or await self._wire.receive()


async def copy(source: Wire, sink: Wire) -> None:
    """Raises only if the source breaks. A sink that has stopped listening may still have something to say."""
    while data := await source.receive():
        try:
            await sink.send(data)
        except OSError:
            return
    with contextlib.suppress(OSError):
        await sink.finish()


async def join(one: Wire, other: Wire) -> None:
    """Until both directions have ended."""
    await together(copy(one, other), copy(other, one))


async def together(*works: Coroutine[Any, Any, object]) -> None:
    """The first to fail ends the others, and its error is raised as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for work in works:
                group.create_task(work)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def end(*tasks: asyncio.Task[Any], why: str | None = None) -> None:
    """Cancels them, waits for them, and ignores how they ended."""
    for task in tasks:
        task.cancel(why)
    await asyncio.gather(*tasks, return_exceptions=True)
