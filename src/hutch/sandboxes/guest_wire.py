"""A TCP connection inside a guest, carried on a line to its agent. `guest.ports.Relay` is the other end."""

import asyncio
import contextlib
from collections.abc import Iterator

from ..guest.framing import CHUNK, HEADER, Kind, frame
from .line import Line

_DELIVERY_SECONDS = 600


class GuestWire:
    """It may be silent for any length of time, as the connection may."""

    def __init__(self, line: Line) -> None:
        self._line = line
        self._ended = self._finished = False

    async def receive(self) -> bytes:
        while not self._ended:
            await asyncio.sleep(0)  # A flood must not hold the loop.
            kind, payload = await self._frame(None)
            if kind not in (Kind.DATA, Kind.END):
                raise ConnectionResetError
            self._ended = kind == Kind.END
            if payload and not self._ended:
                return payload
        return b""

    async def send(self, data: bytes) -> None:
        for start in range(0, len(data), CHUNK):
            piece = memoryview(data)[start : start + CHUNK]
            self._line.send(HEADER.pack(Kind.DATA, len(piece)), piece)
            with _as_a_reset():
                await self._line.flush(None)

    async def finish(self) -> None:
        if not self._finished:
            self._finished = True
            self._line.send(frame(Kind.END))

    async def close(self) -> None:
        """If both directions have ended, waits until the guest's socket has all that was sent."""
        if self._ended and self._finished:
            with contextlib.suppress(OSError):
                await self._frame(_DELIVERY_SECONDS)

    async def _frame(self, seconds: float | None) -> tuple[Kind, bytes]:
        with _as_a_reset():
            return await self._line.receive(seconds)


@contextlib.contextmanager
def _as_a_reset() -> Iterator[None]:
    try:
        yield
    except EOFError, ValueError:
        raise ConnectionResetError from None
