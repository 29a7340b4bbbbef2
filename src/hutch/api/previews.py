"""Serves previews, on a port of their own: what a guest sends never shares an origin with the API."""

import asyncio
import contextlib
import re
import socket
import ssl
import time
from collections.abc import AsyncIterator, Iterator

from ..models.errors import HutchError
from ..network.http_relay import Answer, HttpRelay, Request, Response
from ..network.tls import TlsWire
from ..sandboxes import ports
from ..sandboxes.previews import Ticket
from ..sandboxes.sandbox import Sandbox
from ..sandboxes.service import Sandboxes
from ..wire import SocketWire, Wire, end
from .e2b import hosts, notes
from .e2b.credentials import TRAFFIC

MAX_CONNECTIONS = 4096
_TOKEN = re.compile(rb"hutch_[A-Za-z0-9_-]{43}|e2b_%b[0-9a-f]{86}" % b"hutch_".hex().encode())
_COOKIE_DOMAIN = re.compile(rb";\s*domain\s*=[^;]*", re.IGNORECASE)
_RETRY_SECONDS = 0.1


@contextlib.asynccontextmanager
async def serving_previews(
    listener: socket.socket, template: str, sandboxes: Sandboxes, tls: ssl.SSLContext | None
) -> AsyncIterator[None]:
    connections: set[asyncio.Task[None]] = set()

    async def serve(peer: socket.socket) -> None:
        with contextlib.suppress(OSError, HutchError):
            async with SocketWire(peer) as plain, asyncio.timeout(None) as expiry:
                client = await TlsWire(plain, tls).shake_hands() if tls else plain
                await _PreviewRelay(client, sandboxes, template.partition(":")[0], expiry).run()

    async def accept() -> None:
        listener.setblocking(False)
        while True:
            try:
                peer, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # There is no descriptor to spare just now.
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            if len(connections) >= MAX_CONNECTIONS:
                peer.close()
                continue
            connections.add(task := asyncio.create_task(serve(peer)))
            task.add_done_callback(connections.discard)

    accepting = asyncio.create_task(accept())
    try:
        yield
    finally:
        await end(accepting, *connections)


class _PreviewRelay(HttpRelay):
    """The guest's server sees requests for localhost, as it expects, and never the signed name."""

    idle_seconds = 10

    def __init__(self, client: Wire, sandboxes: Sandboxes, scheme: str, expiry: asyncio.Timeout) -> None:
        super().__init__(client)
        self._sandboxes, self._scheme, self._expiry = sandboxes, scheme.encode(), expiry
        self._target: tuple[Sandbox, int] | None = None
        self._origin = b""

    async def inward(self, request: Request) -> None:
        headers = request.headers
        label = (host := headers.get(b"host").lower()).partition(b".")[0]
        name = label.decode("latin-1")
        by_e2b = hosts.ticket(self._sandboxes, name, headers.get(TRAFFIC))
        target = self._admit(by_e2b or self._sandboxes.previews.check(name))
        if self._target not in (None, target):
            raise Answer(421, "This connection is to another preview.")
        if not request.target.startswith((b"/", b"*")):
            raise Answer(400, "A preview is not a proxy.")
        self._target, self._origin, local = target, self._scheme + b"://" + host, b"localhost:%d" % target[1]

        def inside(text: bytes) -> bytes:
            return text.replace(self._origin, b"http://" + local).replace(host, local).replace(label, b"localhost")

        request.target = _TOKEN.sub(b"", inside(request.target))
        kept = (each for each in headers.items if not _TOKEN.search(each[1]) and each[0].lower() != TRAFFIC)
        headers.items = [(name, inside(value)) for name, value in kept]
        headers.set(b"host", local)
        with _answering():
            if by_e2b:
                await notes.wake(self._sandboxes, target[0])
            elif not target[0].machine:
                await self._sandboxes.pauses.resume(target[0])

    async def connect(self, undo: contextlib.AsyncExitStack) -> Wire:
        assert self._target
        with _answering():
            return await undo.enter_async_context(ports.connect(*self._target))

    def outward(self, response: Response) -> None:
        assert self._target
        local = re.compile(rb"^http://(localhost|127\.0\.0\.1|\[::1\]|0\.0\.0\.0):%d(?=$|[/?#])" % self._target[1])

        def outside(name: bytes, value: bytes) -> bytes:
            if name == b"set-cookie":  # Or it would be sent to other previews.
                return _COOKIE_DOMAIN.sub(b"", value)
            return local.sub(lambda _: self._origin, value) if name == b"location" else value

        headers = response.headers
        headers.items = [(name, outside(name.lower(), value)) for name, value in headers.items]
        headers.set(b"referrer-policy", b"same-origin")

    def _admit(self, ticket: Ticket | None) -> tuple[Sandbox, int]:
        if not ticket:
            raise Answer(403, "This is not the URL of a preview. `hutch preview` gives one.")
        if (left := ticket.expires_at - time.time()) <= 0:
            raise Answer(410, "This preview has expired.")
        if not ticket.sandbox:
            raise Answer(410, "The sandbox of this preview has been destroyed.")
        self._expiry.reschedule(asyncio.get_running_loop().time() + left)
        return ticket.sandbox, ticket.port


@contextlib.contextmanager
def _answering() -> Iterator[None]:
    try:
        yield
    except HutchError as error:
        raise Answer(503 if error.retry_after else 502, str(error), {"X-Content-Type-Options": "nosniff"}) from None
