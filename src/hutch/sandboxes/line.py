"""The daemon's end of one connection to an agent. `guest.connection` says how it outlives a snapshot."""

import asyncio
import socket
from collections.abc import Callable
from typing import cast

from ..guest.framing import AGENT_PORT, CHUNK, HEADER, Kind, parse_header

_READ_AHEAD = 2 * CHUNK


class Line(asyncio.Protocol):
    """Once it is broken its methods raise EOFError. Time that it spends suspended counts against no deadline."""

    def __init__(self) -> None:
        self.port = 0
        self.connecting: asyncio.Task[object] | None = None
        self.broken = False
        self._transport: asyncio.Transport | None = None
        self._received = bytearray()
        self._news = asyncio.Event()
        self._reading = self._writing = True
        # What is to be sent next, for as long as it is suspended.
        self._unsent: list[bytes | memoryview] | None = None
        self._drain_limit = 0
        self._suspensions = 0
        self._parted = False

    @property
    def connected(self) -> bool:
        return self._unsent is None and not self.broken

    @property
    def has_news(self) -> bool:
        return bool(self._received) or self.broken

    async def connect(self, made: socket.socket, address: str, seconds: float) -> None:
        async def dial() -> None:
            loop = asyncio.get_running_loop()
            await loop.sock_connect(made, (address, AGENT_PORT))
            self.port = made.getsockname()[1]
            await loop.create_connection(lambda: self, sock=made)

        self.connecting = task = asyncio.create_task(dial())
        try:
            await asyncio.wait([task], timeout=seconds)
        finally:
            if task.cancel():
                await asyncio.wait([task])
            self.connecting = None
            if task.cancelled() or task.exception():
                made.close()
        if task.cancelled():
            raise EOFError if self.broken else TimeoutError
        task.result()

    def send(self, *pieces: bytes | memoryview) -> None:
        if self._unsent is not None:
            self._unsent += pieces
        elif self._transport and not self._transport.is_closing():
            self._transport.writelines(pieces)

    async def flush(self, seconds: float | None) -> None:
        """Waits until more may be sent."""
        await self._until(lambda: self._writing and self.connected, seconds)

    async def receive(self, seconds: float | None) -> tuple[Kind, bytes]:
        """Raises ValueError for what is not a frame."""
        await self._until(self._has_frame, seconds)
        kind, length = parse_header(self._received)
        with memoryview(self._received) as view:
            payload = bytes(view[HEADER.size : HEADER.size + length])
        del self._received[: HEADER.size + length]
        return kind, payload

    def suspend(self, drain_limit: int) -> None:
        """Holds back what is sent from now on, and takes in all that the agent has sent, up to `drain_limit`."""
        self._unsent, self._drain_limit, self._parted = [], drain_limit, False
        self._read_on()

    async def drained(self) -> None:
        """For when the agent has read to the end. Breaks the line unless both ends stopped cleanly."""
        while self._parted and self._transport:
            await self._await_news()
        if not self._parted:
            self.abort()

    def rejoin(self, greeting: bytes) -> None:
        """Once it has connected again."""
        unsent, self._unsent = self._unsent or [], None
        self._suspensions += 1
        self.send(greeting, *unsent)
        self._news.set()

    def abort(self) -> None:
        self.broken = True
        self._news.set()
        if self.connecting:
            self.connecting.cancel()
        if self._transport:
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._reading = self._writing = True
        self._parted = False
        if self.broken:
            self.abort()

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._news.set()
        if self._unsent is not None:
            if len(self._received) > self._drain_limit:
                self.abort()
        elif len(self._received) > _READ_AHEAD and self._reading and self._transport:
            self._reading = False
            self._transport.pause_reading()

    def eof_received(self) -> None:
        """The transport now sends what it still holds, and closes."""
        self._parted = self._unsent is not None

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        self.broken |= bool(error) or not self._parted
        self._news.set()

    def pause_writing(self) -> None:
        self._writing = False

    def resume_writing(self) -> None:
        self._writing = True
        self._news.set()

    def _has_frame(self) -> bool:
        size = len(self._received) - HEADER.size
        if size >= 0 and size >= parse_header(self._received)[1]:
            return True
        self._read_on()
        return False

    def _read_on(self) -> None:
        if not self._reading and self._transport and not self._transport.is_closing():
            self._reading = True
            self._transport.resume_reading()

    async def _until(self, ready: Callable[[], bool], seconds: float | None) -> None:
        while not ready():
            suspensions = self._suspensions
            try:
                async with asyncio.timeout(seconds):
                    while not ready():
                        if self.broken:
                            raise EOFError
                        await self._await_news()
            except TimeoutError:
                if self._unsent is None and suspensions == self._suspensions:
                    raise

    async def _await_news(self) -> None:
        self._news.clear()
        await self._news.wait()
