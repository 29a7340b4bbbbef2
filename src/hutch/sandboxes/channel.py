"""The daemon's side of the channel to one agent. Everything that comes back is treated as hostile."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Hashable
from functools import cache
from typing import Any, Literal, cast

from pydantic import BaseModel, Field, TypeAdapter

from ..guest.framing import BEAT_SECONDS, CHUNK, HEADER, MAX_PAYLOAD, Kind, frame
from ..models.errors import (
    ConflictError,
    GuestError,
    HutchError,
    InvalidError,
    NotFoundError,
    RateLimitedError,
    UnavailableError,
    named_file_error,
)
from .guest_wire import GuestWire
from .line import Line
from .port import Port

Why = Callable[[], HutchError]
Arguments = dict[str, Any]
CALL_SECONDS = 3 * BEAT_SECONDS
MAX_CALLS, MAX_WIRES = 256, 512
_DRAINED_IN_ALL = 256 << 20
REFUSALS = {kind.code: kind for kind in (InvalidError, NotFoundError, ConflictError)}


class _Refusal(BaseModel):
    code: Literal["invalid", "not_found", "conflict", "file", "internal"]
    message: str
    errno: str = Field("EIO", max_length=20)
    path: str | None = None


class Channel:
    """Each call has a line to itself, so a slow one holds up no other.

    A sandbox keeps its channel from one machine to the next. In between it has no port, and new calls wait.
    """

    def __init__(self, port: Port | None = None) -> None:
        self.last_used = time.monotonic()
        # From its sandbox's create until the first result.
        self.unused_since: float | None = None
        self._port = port
        self._lines: set[Line] = set()
        self._wires = 0
        self._settled = asyncio.Event()
        self._on_demand: Callable[[], Awaitable[None]] | None = None
        self._closed: Why | None = None
        # Why the calls that began before it were ended. Replaced each time that happens.
        self._era: list[Why] = []

    @property
    def in_use(self) -> bool:
        return bool(self._lines)

    @property
    def suspended_ports(self) -> list[int]:
        return [line.port for line in self._lines if not line.broken]

    async def call[R](
        self,
        name: str,
        arguments: Arguments,
        reply: type[R],
        *,
        body: AsyncIterable[bytes] | None = None,
        seconds: float = CALL_SECONDS,
        urgent: bool = False,
    ) -> R:
        """`seconds` limits each wait for the agent, not a whole transfer. MAX_CALLS never stops an `urgent` call."""
        async with self._request(name, arguments, seconds, urgent) as line:
            if body is not None:
                await _send_body(line, body, seconds)
            kind, payload = await _receive(line, seconds)
            if kind != Kind.RESULT:
                raise _malformed()
        return parse(reply, payload)

    async def stream(
        self, name: str, arguments: Arguments, kinds: set[Kind], seconds: float = CALL_SECONDS
    ) -> AsyncGenerator[tuple[Kind, bytes]]:
        """Frames of the given `kinds`, and last the RESULT."""
        async with self._request(name, arguments, seconds) as line:
            while (received := await _receive(line, seconds))[0] != Kind.RESULT:
                if received[0] not in kinds:
                    raise _malformed()
                yield received
                # Frames that are already buffered need no wait, and a flood of them must not hold the loop.
                await asyncio.sleep(0)
        yield received

    @contextlib.asynccontextmanager
    async def wire(self, name: str, arguments: Arguments) -> AsyncGenerator[GuestWire]:
        """For a call that turns its line into a connection. An OSError that leaves the block becomes a HutchError."""
        if self._wires >= MAX_WIRES:
            raise RateLimitedError(f"The sandbox already has {MAX_WIRES} connections open.")
        self._wires += 1
        try:
            async with self._request(name, arguments, CALL_SECONDS, urgent=True) as line:
                try:
                    if (await _receive(line, 3 * CALL_SECONDS))[0] != Kind.BEAT:
                        raise _malformed()
                    yield (wire := GuestWire(line))
                    await wire.close()
                finally:
                    line.abort()
        finally:
            self._wires -= 1

    async def reach(self) -> Port:
        """Waits until calls can be made."""
        while not self._closed and not self._port:
            if self._on_demand:
                await self._on_demand()
            else:
                self._settled.clear()
                await self._settled.wait()
        if self._closed:
            raise self._closed()
        return cast(Port, self._port)

    @contextlib.asynccontextmanager
    async def suspending(self) -> AsyncGenerator[list[int]]:
        """Gives the ports that the agent has to suspend meanwhile. Calls stand still from now until `resume`."""
        port, self._port = self._port, None
        assert port
        if connecting := [line.connecting for line in self._lines if line.connecting]:
            await asyncio.wait(connecting, timeout=CALL_SECONDS)
        lines = list(self._lines)
        for line in lines:
            line.suspend(max(_DRAINED_IN_ALL // len(lines), 2 * MAX_PAYLOAD))
            port.give_back(line)
        try:
            yield self.suspended_ports
            async with asyncio.timeout(CALL_SECONDS):
                await asyncio.gather(*(line.drained() for line in lines))
        except BaseException:
            for line in lines:
                line.abort()
            raise

    def park(self, on_demand: Callable[[], Awaitable[None]]) -> None:
        """From now on a new call awaits `on_demand`, which has to resume the channel or raise."""
        self._on_demand, self._closed = on_demand, None
        self._settled.set()

    async def resume(self, port: Port) -> None:
        async def rejoin(line: Line) -> None:
            greeting = port.request("rejoin", {"port": line.port})
            try:
                await port.connect(port.take(line), CALL_SECONDS)
                line.rejoin(greeting)
            except OSError, EOFError:
                line.abort()

        self._port, self._on_demand, self._closed = port, None, None
        self.last_used = time.monotonic()
        self._settled.set()
        if lines := [line for line in self._lines if not line.broken]:
            await asyncio.gather(*map(rejoin, lines))
            for line in set(lines) - self._lines:  # Its call gave up before it was taken.
                port.give_back(line)

    def interrupt(self, why: Why) -> None:
        """Calls under way raise `why()`."""
        self._era.append(why)
        self._era = []
        for line in self._lines:
            line.abort()

    def close(self, why: Why) -> None:
        """Later calls raise `why()` too, until `resume`: a dead guest would never answer them."""
        self._closed = self._closed or why
        self._settled.set()
        self.interrupt(self._closed)

    @contextlib.asynccontextmanager
    async def _request(
        self, name: str, arguments: Arguments, seconds: float, urgent: bool = False
    ) -> AsyncGenerator[Line]:
        era = self._era
        port = await self.reach()
        if era:
            raise era[0]()
        if len(self._lines) - self._wires >= MAX_CALLS and not urgent:
            raise RateLimitedError(f"The sandbox already has {MAX_CALLS} requests under way.")
        self._lines.add(line := port.take())
        reusable = timed_out = False
        try:
            if not line.port:
                await port.connect(line, seconds)
            line.send(port.request(name, arguments))
            yield line
            reusable = self._port is not None and line.connected
        except HutchError:
            raise
        except (OSError, EOFError) as error:
            if era:
                raise era[0]() from None
            timed_out = isinstance(error, TimeoutError)
            why = f"did not answer within {seconds:g} s" if timed_out else "is not answering"
            raise UnavailableError(f"The sandbox's agent {why}.") from error
        finally:
            self._lines.remove(line)
            self.last_used = time.monotonic()
            if not reusable:
                line.abort()
            (self._port or port).give_back(line, reusable=reusable, timed_out=timed_out)


async def _receive(line: Line, seconds: float) -> tuple[Kind, bytes]:
    try:
        kind, payload = await line.receive(seconds)
    except ValueError as error:
        raise _malformed() from error
    if kind == Kind.ERROR:
        refusal = parse(_Refusal, payload)
        message = refusal.message[:1000]
        if refusal.code == "file":
            raise named_file_error(refusal.errno, message, refusal.path and refusal.path[:4096])
        raise REFUSALS.get(refusal.code, GuestError)(message)
    return kind, payload


async def _send_body(line: Line, body: AsyncIterable[bytes], seconds: float) -> None:
    async for data in body:
        if line.has_news:  # Only a refusal comes before the end.
            return
        for start in range(0, len(data), CHUNK):
            piece = memoryview(data)[start : start + CHUNK]
            line.send(HEADER.pack(Kind.DATA, len(piece)), piece)
        await line.flush(seconds)
    line.send(frame(Kind.END))


async def at_once(data: bytes) -> AsyncGenerator[bytes]:
    """As a body."""
    yield data


def parse[R](kind: type[R], payload: bytes) -> R:
    try:
        # Pydantic's own JSON parser refuses the surrogate escapes in file names that are not UTF-8.
        value: R = _adapter(cast(Hashable, kind)).validate_python(json.loads(payload, parse_constant=int))
    except (ValueError, RecursionError) as error:
        raise _malformed() from error
    return value


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _malformed() -> GuestError:
    return GuestError("The sandbox's agent sent a malformed reply.")
