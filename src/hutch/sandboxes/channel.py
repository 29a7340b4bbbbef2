"""The daemon's side of the channel to one agent. Everything that comes back is treated as hostile."""

import asyncio
import contextlib
import json
import socket
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Hashable
from functools import cache
from typing import Any, Literal, TypeVar, cast

from pydantic import BaseModel, Field, TypeAdapter

from ..guest.framing import AGENT_PORT, BEAT_SECONDS, CHUNK, HEADER, Kind, frame, json_frame, parse_header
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

R = TypeVar("R")
Arguments = dict[str, Any]
CALL_SECONDS = 3 * BEAT_SECONDS
MAX_CALLS = 256
_KEPT_IDLE = 4
_REFUSALS = {kind.code: kind for kind in (InvalidError, NotFoundError, ConflictError)}


class _Refusal(BaseModel):
    code: Literal["invalid", "not_found", "conflict", "file", "internal"]
    message: str
    errno: str = Field("EIO", max_length=20)
    path: str | None = None


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.reusable = False

    async def receive(self, seconds: float | None) -> tuple[Kind, bytes]:
        async with asyncio.timeout(seconds):
            try:
                kind, length = parse_header(await self.reader.readexactly(HEADER.size))
            except ValueError as error:
                raise _malformed() from error
            payload = await self.reader.readexactly(length)
        if kind == Kind.ERROR:
            refusal = parse(_Refusal, payload)
            message = refusal.message[:1000]
            if refusal.code == "file":
                raise named_file_error(refusal.errno, message, refusal.path and refusal.path[:4096])
            raise _REFUSALS.get(refusal.code, GuestError)(message)
        return kind, payload

    async def send_body(self, body: AsyncIterable[bytes], seconds: float, refused: Callable[[], bool]) -> None:
        async for data in body:
            if refused():
                return
            for start in range(0, len(data), CHUNK):
                piece = memoryview(data)[start : start + CHUNK]
                self.writer.writelines((HEADER.pack(Kind.DATA, len(piece)), piece))
            async with asyncio.timeout(seconds):
                await self.writer.drain()
        self.writer.write(frame(Kind.END))


class Channel:
    """Each call has a connection to itself, so a slow one holds up no other."""

    def __init__(self, make_socket: Callable[[], socket.socket], address: str, key: str) -> None:
        self.key = key
        self.around_calls: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        self._make_socket, self._address = make_socket, address
        self._idle: list[_Connection] = []
        self._busy: set[_Connection] = set()
        self._connecting: set[asyncio.Task[None]] = set()
        self._closed: Callable[[], HutchError] | None = None

    async def call(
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
        async with self._request(name, arguments, seconds, urgent) as connection:
            if body is None:
                kind, payload = await connection.receive(seconds)
            else:
                answer = asyncio.create_task(connection.receive(None))
                try:
                    await connection.send_body(body, seconds, refused=answer.done)
                    kind, payload = await asyncio.wait_for(answer, seconds)
                finally:
                    if not answer.cancel() and not answer.cancelled():
                        answer.exception()
            if kind != Kind.RESULT:
                raise _malformed()
            connection.reusable = True
        return parse(reply, payload)

    async def stream(
        self, name: str, arguments: Arguments, kinds: set[Kind], seconds: float = CALL_SECONDS
    ) -> AsyncGenerator[tuple[Kind, bytes], None]:
        """Frames of the given `kinds`, and last the RESULT."""
        async with self._request(name, arguments, seconds) as connection:
            while (received := await connection.receive(seconds))[0] != Kind.RESULT:
                if received[0] not in kinds:
                    raise _malformed()
                yield received
                # Frames that are already buffered need no wait, and a flood of them must not hold the loop.
                await asyncio.sleep(0)
            connection.reusable = True
        yield received

    def close(self, why: Callable[[], HutchError]) -> None:
        """Calls under way, and any later ones, raise `why()`: a dead guest would never answer them."""
        self._closed = self._closed or why
        for connection in (*self._idle, *self._busy):
            connection.writer.transport.abort()
        self._idle.clear()
        for task in self._connecting:
            task.cancel()

    @contextlib.asynccontextmanager
    async def _request(
        self, name: str, arguments: Arguments, seconds: float, urgent: bool = False
    ) -> AsyncGenerator[_Connection, None]:
        if self._closed:
            raise self._closed()
        if len(self._busy) + len(self._connecting) >= MAX_CALLS and not urgent:
            raise RateLimitedError(f"The sandbox already has {MAX_CALLS} requests under way.")
        connection = None
        try:
            with self.around_calls:
                self._busy.add(connection := self._idle.pop() if self._idle else await self._connect(seconds))
                connection.reusable = False
                connection.writer.write(
                    json_frame(Kind.REQUEST, {"key": self.key, "call": name, "arguments": arguments})
                )
                yield connection
        except HutchError:
            raise
        except (OSError, EOFError, RuntimeError) as error:  # uvloop raises the last for a closed transport.
            if self._closed:
                raise self._closed() from None
            why = f"did not answer within {seconds:g} s" if isinstance(error, TimeoutError) else "is not answering"
            raise UnavailableError(f"The sandbox's agent {why}.") from error
        finally:
            if connection:
                self._busy.discard(connection)
                if connection.reusable and len(self._idle) < _KEPT_IDLE and not self._closed:
                    self._idle.append(connection)
                else:
                    connection.writer.transport.abort()

    async def _connect(self, seconds: float) -> _Connection:
        made = self._make_socket()
        try:
            task = asyncio.ensure_future(asyncio.get_running_loop().sock_connect(made, (self._address, AGENT_PORT)))
            self._connecting.add(task)
            try:
                await asyncio.wait([task], timeout=seconds)
            finally:
                self._connecting.discard(task)
                if task.cancel():
                    await asyncio.wait([task])
            if task.cancelled():
                raise TimeoutError
            task.result()
        except BaseException:
            made.close()
            raise
        connection = _Connection(*await asyncio.open_connection(sock=made, limit=CHUNK))
        if self._closed:
            connection.writer.transport.abort()
        return connection


def parse(kind: type[R], payload: bytes) -> R:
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
