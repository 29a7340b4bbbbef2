"""Passes HTTP/1 requests and replies on as they come, and lets a subclass change them on the way."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from http import HTTPStatus
from typing import Protocol

import h11

from ..wire import Replayed, Wire, end, join

MAX_HEAD = 64 << 10
_LINGER_SECONDS = 1


class Headers:
    """In their order and their spelling. Names are given in lower case."""

    def __init__(self, items: Iterable[tuple[bytes, bytes]] = ()) -> None:
        self.items = list(items)

    def get(self, name: bytes) -> bytes:
        return b",".join(value for key, value in self.items if key.lower() == name)

    def drop(self, *names: bytes) -> None:
        self.items = [(key, value) for key, value in self.items if key.lower() not in names]

    def set(self, name: bytes, value: bytes) -> None:
        self.drop(name)
        self.items.insert(0 if name == b"host" else len(self.items), (name.title(), value))


@dataclass
class Request:
    method: bytes
    target: bytes
    headers: Headers


@dataclass
class Response:
    status: int
    reason: bytes
    headers: Headers


class Filter(Protocol):
    """Changes a body. It may hold bytes back, and may raise ValueError."""

    def feed(self, data: bytes) -> Iterable[bytes]: ...

    def end(self) -> bytes: ...


class Answer(Exception):
    """Raised to answer a request without passing it on."""

    def __init__(self, status: int, text: str, headers: dict[str, str] | None = None) -> None:
        self.status, self.text = status, text
        self.headers = {"Content-Type": "text/plain; charset=utf-8", **(headers or {})}


class _Peer:
    def __init__(self, wire: Wire, role: type[h11.CLIENT | h11.SERVER]) -> None:
        self.wire, self.http = wire, h11.Connection(role, MAX_HEAD)

    async def next_event(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            await self.read()
        return event

    async def read(self) -> None:
        self.http.receive_data(await self.wire.receive())

    async def send(self, event: h11.Event) -> None:
        if data := self.http.send(event):
            await self.wire.send(data)


class HttpRelay(ABC):
    """One client's connection, with at most one to a server, which lasts as long."""

    idle_seconds: float | None = None

    def __init__(self, client: Wire, connected: Wire | None = None) -> None:
        """`connected` is a wire to the server that `connect` will use."""
        self._client, self._connected = _Peer(client, h11.SERVER), connected
        self._server: _Peer | None = None
        self._method = b""
        self._undo = contextlib.AsyncExitStack()

    @abstractmethod
    async def inward(self, request: Request) -> None:
        """Changes it, or raises an Answer."""

    @abstractmethod
    async def connect(self, undo: contextlib.AsyncExitStack) -> Wire:
        """For the first request that is passed on. May raise an Answer."""

    def outward(self, response: Response) -> Filter | None:
        """Changes it. The filter is for its body, which then loses its trailers, or for all that follows a 101."""
        return None

    async def run(self) -> None:
        async with self._undo:
            while True:
                try:
                    if not await self._exchange():
                        break
                except Answer as answer:
                    if not await self._answer(answer):
                        break
                except (h11.ProtocolError, ValueError, OSError) as error:
                    ours = self._client.http.their_state is h11.ERROR
                    why = "The request is malformed" if ours else "The server's reply was malformed or did not come"
                    await self._answer(Answer(400 if ours else 502, f"{why} ({type(error).__name__})."), last=True)
                    break
            for peer in filter(None, (self._client, self._server)):
                with contextlib.suppress(OSError):
                    await peer.wire.finish()
        # Closing with a request's body unread would reset the connection, and lose the reply.
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self._client.wire.receive():
                    pass

    async def _exchange(self) -> bool:
        """False if it was the last."""
        if not isinstance(first := await self._next_request(), h11.Request):
            return False
        self._method, request = first.method, Request(first.method, first.target, Headers(first.headers.raw_items()))
        if request.headers.get(b"transfer-encoding"):
            request.headers.drop(b"content-length")
        await self.inward(request)
        server = self._server = self._server or _Peer(await self.connect(self._undo), h11.CLIENT)
        if not request.headers.get(b"host"):  # HTTP/1.0 needs none.
            request.headers.set(b"host", b"")
        await server.send(h11.Request(method=request.method, target=request.target, headers=request.headers.items))
        upload = asyncio.create_task(self._pass_request_body(server))
        download = asyncio.create_task(self._pass_response(server))
        try:
            await asyncio.wait([upload, download], return_when=asyncio.FIRST_COMPLETED)
            if not download.done():
                upload.result()
            filter = await download
        finally:
            await end(upload, download)
        if self._client.http.our_state is h11.SWITCHED_PROTOCOL:
            client_wire, server_wire = (Replayed(p.wire, p.http.trailing_data[0]) for p in (self._client, server))
            await join(client_wire, _Filtered(server_wire, filter) if filter else server_wire)
            return False
        return _next_cycle(server) and _next_cycle(self._client)

    async def _next_request(self) -> object:
        """None if the server ends the connection first, as the client would have seen it do."""
        waits: list[asyncio.Task[object]] = [asyncio.create_task(self._client.next_event())]
        if server := self._server.wire if self._server else self._connected:
            waits.append(asyncio.create_task(server.receive()))
        try:
            await asyncio.wait(waits, timeout=self.idle_seconds, return_when=asyncio.FIRST_COMPLETED)
            return waits[0].result() if waits[0].done() and not any(wait.done() for wait in waits[1:]) else None
        finally:
            await end(*waits)

    async def _pass_request_body(self, server: _Peer) -> None:
        client = self._client
        while client.http.their_state is h11.SEND_BODY:
            event = await client.next_event()
            assert isinstance(event, h11.Data | h11.EndOfMessage)
            try:
                await server.send(event)
            except OSError:  # It may have answered without waiting for the rest.
                return
        if not any(client.http.trailing_data):
            await client.read()
        if client.http.trailing_data == (b"", True):
            with contextlib.suppress(OSError):
                await server.wire.finish()

    async def _pass_response(self, server: _Peer) -> Filter | None:
        client, filter = self._client, None
        while True:
            event = await server.next_event()
            if isinstance(event, h11.Response | h11.InformationalResponse):
                filter = self.outward(
                    head := Response(event.status_code, event.reason, Headers(event.headers.raw_items()))
                )
                if head.status >= 200 or client.http.their_http_version != b"1.0":
                    await client.send(
                        type(event)(status_code=head.status, reason=head.reason, headers=head.headers.items)
                    )
                if client.http.our_state is h11.SWITCHED_PROTOCOL:
                    return filter
            elif isinstance(event, h11.Data):
                for data in filter.feed(event.data) if filter else [event.data]:
                    if data:
                        await client.send(h11.Data(data))
            elif isinstance(event, h11.EndOfMessage):
                if filter and (data := filter.end()):
                    await client.send(h11.Data(data))
                trailers = event.headers.raw_items() if not filter and client.http.their_http_version != b"1.0" else []
                await client.send(h11.EndOfMessage(headers=trailers))
                return None
            else:
                raise ConnectionResetError

    async def _answer(self, answer: Answer, last: bool = False) -> bool:
        """False if it was the last. Raises if a reply has begun, so that the client sees that cut."""
        client, body = self._client, f"{answer.text}\n".encode()
        if client.http.our_state not in (h11.IDLE, h11.SEND_RESPONSE):
            raise ConnectionResetError
        with contextlib.suppress(h11.ProtocolError):
            last = last or not isinstance(client.http.next_event(), h11.EndOfMessage) or answer.status >= 400
        headers = {**answer.headers, "Content-Length": str(len(body)), **({"Connection": "close"} if last else {})}
        reason = HTTPStatus(answer.status).phrase
        await client.send(h11.Response(status_code=answer.status, reason=reason, headers=list(headers.items())))
        if self._method != b"HEAD" or client.http.their_http_version is None:
            await client.send(h11.Data(body))
        await client.send(h11.EndOfMessage())
        return _next_cycle(client)


class _Filtered:
    def __init__(self, wire: Wire, filter: Filter) -> None:
        self._wire, self._filter = wire, filter
        self.send, self.finish = wire.send, wire.finish

    async def receive(self) -> bytes:
        while data := await self._wire.receive():
            if passed := b"".join(self._filter.feed(data)):
                return passed
        return b""


def _next_cycle(peer: _Peer) -> bool:
    if done := peer.http.our_state is peer.http.their_state is h11.DONE:
        peer.http.start_next_cycle()
    return done
