"""What every request passes first: who it is from, how often, and how large."""

import asyncio
import contextlib
from collections.abc import Awaitable

from starlette.types import Message, Receive, Scope, Send

from ..host.rates import RateLimit
from ..models.errors import HutchError, InvalidError, TooLargeError
from ..models.fields import MAX_BODY
from ..models.records import GENERATION
from ..models.units import format_size
from ..store.tokens import digest
from .app import NativeDoor
from .context import Node
from .e2b.door import E2bDoor

_STALL_SECONDS = 300


class Gate:
    def __init__(self, node: Node, projects_by_digest: dict[str, str], rate: int) -> None:
        def project_of(token: bytes) -> str | None:
            return projects_by_digest.get(digest(token))

        self._node, self._native, self._e2b = node, NativeDoor(project_of), E2bDoor(node, project_of)
        self._rate = RateLimit(rate, "requests")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, door = dict(scope["headers"]), self._e2b if E2bDoor.serves(scope) else self._native
        try:
            project = None
            try:
                project = door.identify(scope, headers)
            finally:
                self._rate.spend(project)  # Callers without a token share one allowance.
            if scope["type"] == "websocket":
                pass
            elif door.reads_as_it_comes(scope):
                receive = _with_deadline(receive)
            elif b"content-length" in headers or b"transfer-encoding" in headers:
                receive = await _whole_body(receive, int(headers.get(b"content-length", 0)))
        except HutchError as error:
            await door.refusal(scope, error)(scope, receive, send)
        else:
            scope["node"], scope["project"] = self._node, project
            # Only a daemon that is stopping cancels a request. Its client tries again, so that is no error to log.
            with contextlib.suppress(asyncio.CancelledError):
                await door.app(scope, receive, _naming_the_generation(scope, send))


def _naming_the_generation(scope: Scope, send: Send) -> Send:
    def send_with_header(message: Message) -> Awaitable[None]:
        if "generation" in scope and message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], (GENERATION.encode(), scope["generation"].encode())]
        return send(message)

    return send_with_header


def _with_deadline(receive: Receive) -> Receive:
    async def receive_in_time() -> Message:
        try:
            async with asyncio.timeout(_STALL_SECONDS):
                return await receive()
        except TimeoutError:
            raise InvalidError(f"No more of the request's body came for {_STALL_SECONDS} s.") from None

    return receive_in_time


async def _whole_body(receive: Receive, announced: int) -> Receive:
    body = bytearray()
    next_part = _with_deadline(receive)
    while max(announced, len(body)) <= MAX_BODY:
        message = await next_part()
        if message["type"] != "http.request":
            raise InvalidError("The request ended before its body did.")
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= MAX_BODY:
            unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

            async def replay(unread: list[Message] = unread) -> Message:
                return unread.pop() if unread else await receive()

            return replay
    raise TooLargeError(f"The request's body is over the limit of {format_size(MAX_BODY)}.")
