"""Requests to the daemon, carried on through its restarts."""

import json
import math
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from contextlib import closing
from datetime import timedelta
from functools import cache
from typing import Any
from urllib.parse import quote, urlencode
lazy import random

from ..guest.framing import BEAT_SECONDS, HEADER, MEDIA_TYPE, Kind, parse_header
from ..models.errors import (
    HostFullError,
    HutchError,
    InvalidError,
    PausedError,
    RateLimitedError,
    TooLargeError,
    UnavailableError,
    UnreachableError,
    from_problem,
)
from .blocking_transport import BlockingTransport
from .endpoint import Endpoint
from .transport import Body, Interrupted, Reply, Transport
lazy from .async_transport import AsyncTransport

Query = Mapping[str, object]
# How long a call goes on trying while the daemon is away or the sandbox is not answering.
PATIENCE_SECONDS = 120.0
# Longer than any deadline of the daemon's own, so that its error is the one that callers see.
_REPLY_SECONDS = 660.0
STREAM_SECONDS = 6 * BEAT_SECONDS
_NOTICEABLE_SECONDS = 3
PASSING = (Interrupted, UnavailableError, RateLimitedError, PausedError)
_PAUSED_POLL_SECONDS = 0.25


class Client:
    def __init__(self, endpoint: Endpoint, transport: Transport) -> None:
        self.endpoint, self.transport = endpoint, transport
        self.has_answered = self.waits_out_pauses = False
        # Called when a call has been waiting a while for the daemon.
        self.on_waiting: Callable[[], object] = lambda: None

    async def call(
        self,
        method: str,
        path: str,
        value: object = None,
        *,
        query: Query | None = None,
        headers: dict[str, str] | None = None,
        patience: float = PATIENCE_SECONDS,
    ) -> Any:
        """Sends `value`, as it is if it is bytes and else as JSON. Repeating the request must be harmless."""
        return await self.persist(lambda: self.send(method, path, value, query=query, headers=headers), patience)

    async def persist[R](self, attempt: Callable[[], Awaitable[R]], patience: float = PATIENCE_SECONDS) -> R:
        retries = Retries(self, patience)
        while True:
            try:
                return await attempt()
            except PASSING as error:
                await retries.wait_or_raise(error)

    async def pages(self, path: str, field: str, query: Query, most: float = math.inf) -> list[dict[str, Any]]:
        items, cursor = [], None
        while True:
            page = await self.call("GET", path, query={**query, "cursor": cursor})
            items += page[field]
            if len(items) > most:
                raise TooLargeError(f"There are more than {most} {field}.")
            if (cursor := page["next_cursor"]) is None:
                return items

    async def send(
        self,
        method: str,
        path: str,
        value: object = None,
        *,
        query: Query | None = None,
        headers: dict[str, str] | None = None,
    ) -> Any:
        """One attempt."""
        with closing(await self.open(method, path, value, query, headers or {}, _REPLY_SECONDS)) as reply:
            content = await reply.read_all()
        try:
            return json.loads(content) if content else None
        except ValueError:
            raise HutchError(f"{self.endpoint} does not answer as a Hutch daemon would.") from None

    async def frames(
        self, method: str, path: str, value: object = None, *, query: Query | None = None
    ) -> AsyncGenerator[tuple[Kind, bytes]]:
        """One attempt. The last frame is the RESULT."""
        with closing(await self.open(method, path, value, query, {"Accept": MEDIA_TYPE}, STREAM_SECONDS)) as reply:
            while True:
                kind, length = parse_header(await _read_exactly(reply, HEADER.size))
                payload = await _read_exactly(reply, length) if length else b""
                if kind == Kind.ERROR:
                    raise from_problem(json.loads(payload))
                if kind == Kind.RESULT:
                    await reply.read_all()
                    break
                yield kind, payload
        yield kind, payload

    async def events(
        self, path: str, query: Query | None = None, body: object = None
    ) -> AsyncGenerator[dict[str, str]]:
        """One attempt. Each server-sent event's fields, as the daemon writes them."""
        with closing(await self.open("POST" if body else "GET", path, body, query, {}, STREAM_SECONDS)) as reply:
            unfinished: list[bytes] = []
            while data := await reply.read_some():
                unfinished.append(data)
                if b"\n" in data:
                    *whole, rest = b"".join(unfinished).split(b"\n\n")
                    unfinished = [rest]
                    for event in whole:
                        yield dict(line.partition(": ")[::2] for line in event.decode().split("\n"))

    async def open(
        self, method: str, path: str, value: object, query: Query | None, headers: dict[str, str], seconds: float
    ) -> Reply:
        body: Body
        if isinstance(value, dict):
            body, headers = encode_json(value), headers | {"Content-Type": "application/json"}
        else:
            body = value  # type: ignore[assignment]
        given = {name: value for name, value in (query or {}).items() if value is not None}
        target = f"/api/v1{path}" + (f"?{urlencode(given, doseq=True, errors='surrogateescape')}" if given else "")
        reply = await self.transport.request(method, target, headers | self.endpoint.headers, body, seconds)
        self.has_answered = True
        if reply.status < 300:
            return reply
        with closing(reply):
            content = await reply.read_all()
        try:
            raise from_problem(json.loads(content))
        except json.JSONDecodeError, UnicodeDecodeError:  # Not the daemon's own: a proxy's, perhaps.
            kind = UnavailableError if reply.status in (502, 503, 504) else HutchError
            raise kind(f"{self.endpoint} answered {reply.status}: {content[:200]!r}") from None


class Retries:
    """The pauses between the attempts of one call."""

    def __init__(self, client: Client, patience: float = PATIENCE_SECONDS) -> None:
        self._client, self._patience = client, patience
        self.reset()

    def reset(self) -> None:
        """For when the call has made progress."""
        self._since: float | None = None
        self._pause, self._told = 0.01, False

    async def wait_or_raise(self, error: Exception) -> None:
        self._since = self._since or time.monotonic()
        # A full host has already queued the request, and what to do next is the caller's choice.
        if isinstance(error, HostFullError):
            raise error
        if isinstance(error, PausedError):
            if not self._client.waits_out_pauses or not self._patience:
                raise error
            self.reset()
            # At random, or it could miss every one of a series of short resumes.
            return await self._client.transport.sleep(random.uniform(0.1, 1) * _PAUSED_POLL_SECONDS)
        endpoint = self._client.endpoint
        if isinstance(error, Interrupted) and not self._daemon_expected():
            hint = "Start one with `hutch serve --detach`." if endpoint.socket else "Check HUTCH_URL, and its scheme."
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                advice = "Use a name that it has, and set HUTCH_CA_FILE to it or to its authority's"
                raise UnreachableError(f"The certificate at {endpoint} is not trusted ({error}). {advice}.") from None
            raise UnreachableError(f"No daemon answers at {endpoint} ({error}). {hint}") from None
        if time.monotonic() - self._since >= self._patience:
            if isinstance(error, Interrupted):
                raise UnreachableError(f"The daemon at {endpoint} has stopped answering ({error}).") from None
            raise error
        if isinstance(error, Interrupted) and not self._told and time.monotonic() - self._since > _NOTICEABLE_SECONDS:
            self._told = True
            self._client.on_waiting()
        await self._client.transport.sleep(self._pause)
        self._pause = min(self._pause * 2, 0.25 if isinstance(error, Interrupted) else 1)
        return None

    def _daemon_expected(self) -> bool:
        """One that has answered may be restarting. One that crashed leaves its socket; `shutdown` does not."""
        socket = self._client.endpoint.socket
        return self._client.has_answered or bool(socket and os.path.exists(socket))


@cache
def blocking_client(endpoint: Endpoint) -> Client:
    return Client(endpoint, BlockingTransport(endpoint))


@cache
def async_client(endpoint: Endpoint) -> Client:
    return Client(endpoint, AsyncTransport(endpoint))


def new_id() -> str:
    return os.urandom(8).hex()


def segment(reference: str) -> str:
    """A name or an id as one segment of a URL's path."""
    if not isinstance(reference, str) or not reference.strip(".") or "/" in reference:
        raise InvalidError(f"{reference!r} is not a name or an id.")
    return quote(reference, safe="", errors="surrogateescape")


def as_bytes(data: object, name: str) -> bytes:
    if not isinstance(data, str | bytes | bytearray | memoryview):
        raise InvalidError(f"{name}: must be bytes or text, not {type(data).__name__}")
    try:
        return data.encode(errors="surrogateescape") if isinstance(data, str) else bytes(data)
    except UnicodeEncodeError as error:
        raise InvalidError(f"{name}: {error}") from None


def encode_json(fields: dict[str, object]) -> bytes:
    def plain(value: object) -> object:
        if isinstance(value, timedelta):
            return value.total_seconds()
        if isinstance(value, bytes | os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, Mapping):
            return dict(value)
        raise InvalidError(f"A {type(value).__name__} cannot be an argument: {value!r:.80}")

    return json.dumps(fields, default=plain).encode()


async def _read_exactly(reply: Reply, size: int) -> bytes:
    if len(data := await reply.read(size)) < size:
        raise Interrupted("the stream ended early")
    return data
