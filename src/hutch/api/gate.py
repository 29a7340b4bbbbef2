"""What every request passes first: who it is from, how often, and how large."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..host.rates import RateLimit
from ..models.errors import AuthError, HutchError, InvalidError, TooLargeError
from ..models.fields import MAX_BODY
from ..models.records import GENERATION
from ..models.units import format_size
from ..sandboxes.service import DEFAULT_PROJECT
from ..store.tokens import digest
from .context import Node
from .replies import problem

_PUBLIC = {"/healthz"}
_UPLOADS = re.compile(r"PUT /api/v1/sandboxes/[^/]+/files/(content|tree)|POST /api/v1/uploads")
_REFUSED = "The token is {}. Set HUTCH_TOKEN, or send `Authorization: Bearer`, with the one in $HUTCH_HOME/token."
_STALL_SECONDS = 300


class Gate:
    def __init__(self, app: ASGIApp, node: Node, projects_by_digest: dict[str, str], rate: int) -> None:
        self._app, self._node, self._projects = app, node, projects_by_digest
        self._rate = RateLimit(rate, "requests")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        try:
            project = self._identify(scope, headers.get(b"authorization", b""))
            self._rate.spend(project)  # Callers without a token share one allowance.
            if project is None and scope["path"] not in _PUBLIC:
                raise AuthError(_REFUSED.format("wrong" if b"authorization" in headers else "missing"))
            if scope["type"] == "websocket":
                pass
            elif _UPLOADS.fullmatch(f"{scope['method']} {scope['path']}"):
                receive = _with_deadline(receive)
            elif b"content-length" in headers or b"transfer-encoding" in headers:
                receive = await _whole_body(receive, int(headers.get(b"content-length", 0)))
        except HutchError as error:
            await problem(error)(scope, receive, send)
        else:
            scope["node"], scope["project"] = self._node, project
            # Only a daemon that is stopping cancels a request. Its client tries again, so that is no error to log.
            with contextlib.suppress(asyncio.CancelledError):
                await self._app(scope, receive, _naming_the_generation(scope, send))

    def _identify(self, scope: Scope, authorization: bytes) -> str | None:
        # Only a Unix socket has no port, and only root can open ours.
        if scope["server"] and scope["server"][1] is None:
            return DEFAULT_PROJECT
        scheme, _, token = authorization.partition(b" ")
        return self._projects.get(digest(token.strip())) if scheme.lower() == b"bearer" else None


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
