"""What every request passes first: who it is from, whether they may, how often, and how large."""

import asyncio
import contextlib
from collections.abc import Awaitable

from starlette.types import Message, Receive, Scope, Send

from ..host.rates import RateLimit
from ..models.errors import AuthError, HutchError, InvalidError, TooLargeError
from ..models.fields import MAX_BODY
from ..models.records import GENERATION
from ..models.units import format_size
from ..telemetry.metrics import REQUESTS
from .app import NativeDoor
from .auditing import Auditing
from .context import Node
from .door import Door, Effect
from .e2b.door import E2bDoor

_STALL_SECONDS = 300
# As nginx logs a request whose client has gone.
_UNANSWERED = 499
_PROBES = ("/healthz", "/readyz")


class Gate:
    def __init__(self, node: Node, rate: int) -> None:
        self._node, self._tokens, self._rate = node, node.operations.tokens, RateLimit(rate, "requests")
        self._native, self._e2b = NativeDoor(self._tokens), E2bDoor(node)
        self._auditing = Auditing(node.operations.backlog)
        self._under_way: dict[asyncio.Task[object] | None, Scope] = {}
        self._tokens.on_revoked = self._cut_off
        node.operations.chores.append(self._cut_off)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, door = dict(scope["headers"]), self._e2b if E2bDoor.serves(scope) else self._native
        request = f"{scope.get('method', 'CONNECT')} {scope['path']}"
        scope["node"], scope["auditing"], scope["caller"], effect = (
            self._node,
            self._auditing,
            None,
            door.effect(request),
        )
        send = self._watching(scope, send, door, effect)
        try:
            caller = None
            try:
                caller = door.identify(scope, headers)
            finally:
                # Callers without a token share one allowance, which must not use up that of a supervisor's probes.
                self._rate.spend(scope["path"] if scope["path"] in _PROBES else caller.project if caller else None)
            scope["caller"] = caller
            if caller and effect is not Effect.NONE:
                caller.require("user")
            if scope["type"] == "websocket":
                pass
            elif door.reads_as_it_comes(request):
                receive = _with_deadline(receive)
            elif b"content-length" in headers or b"transfer-encoding" in headers:
                receive = await _whole_body(receive, int(headers.get(b"content-length", 0)))
                if caller and not self._tokens.is_live(caller):
                    raise AuthError("The token has expired or been revoked.")
        except HutchError as error:
            return await door.refusal(scope, error)(scope, receive, send)
        self._under_way[task := asyncio.current_task()] = scope
        try:
            # The daemon is stopping, and the client tries again; or its token has ended. Neither is an error to log.
            with contextlib.suppress(asyncio.CancelledError):
                await door.app(scope, receive, send)
        finally:
            del self._under_way[task]
            status = scope.get("late_status") if "status" in scope else _UNANSWERED
            if effect is not Effect.NONE and scope["caller"] and status:
                self._audit(scope, door, effect, status)
        return None

    def _watching(self, scope: Scope, send: Send, door: Door, effect: Effect) -> Send:
        """An entry is in the audit log before its caller has the answer."""

        def send_after_a_look(message: Message) -> Awaitable[None]:
            if (kind := message["type"]).endswith(".start") or kind == "websocket.accept":
                scope["status"] = status = message.get("status", 101)
                REQUESTS.labels(door.name, f"{status // 100}xx").inc()
                if effect is not Effect.NONE and scope["caller"]:
                    self._audit(scope, door, effect, status)
                if "generation" in scope and kind == "http.response.start":
                    message["headers"] = [*message["headers"], (GENERATION.encode(), scope["generation"].encode())]
            return send(message)

        return send_after_a_look

    def _audit(self, scope: Scope, door: Door, effect: Effect, status: int) -> None:
        action = getattr(scope.get("endpoint"), "__name__", scope.get("method", "connect"))
        self._auditing.record(scope, door.name, str(action), status, effect is Effect.TRICKLE)

    def _cut_off(self) -> None:
        """The requests whose tokens have ended, such as one that follows a terminal."""
        for task, scope in self._under_way.items():
            if task and (caller := scope["caller"]) and not self._tokens.is_live(caller) and "revoking" not in scope:
                scope["abort"]()
                task.get_loop().call_soon(task.cancel)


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
