"""The server's side of Connect RPC with the JSON codec: https://connectrpc.com/docs/protocol."""

import struct
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from starlette.requests import Request
from starlette.responses import Response

from ...models.errors import HutchError, InvalidError, TooLargeError
from ...models.records import to_json
from ...models.units import format_size
from ..context import body
from ..replies import Json, Stream
from .errors import Unsupported, connect_error
from .routing import Handler, Message, checked
from .visit import Visit

_ENVELOPE, _END = struct.Struct(">BI"), 2
_LONGEST_MESSAGE = 32 << 20
Reply = dict[str, object]


class DeadlineExceeded(Exception):
    pass


class _Envelopes(Stream):
    media_type = "application/connect+json"


def unary[M: Message](kind: type[M]) -> Callable[[Callable[[Visit, M], Awaitable[Reply]]], Handler]:
    def wrap(method: Callable[[Visit, M], Awaitable[Reply]]) -> Handler:
        async def handle(request: Request) -> Response:
            try:
                content = bytearray()
                async for data in body(request):
                    content += data
                    _limit(len(content))
                return Json(await method(await Visit.begin(request), checked(kind, bytes(content))))
            except HutchError as error:
                status, said = connect_error(error)
                return Json(said, status)

        return _named_after(method, handle)

    return wrap


def server_stream[M: Message](kind: type[M]) -> Callable[[Callable[[Visit, M], AsyncGenerator[Reply]]], Handler]:
    def wrap(method: Callable[[Visit, M], AsyncGenerator[Reply]]) -> Handler:
        async def handle(request: Request) -> Response:
            content = await request.body()

            async def replies() -> AsyncGenerator[Reply]:
                asked = checked(kind, content[_ENVELOPE.size :])
                async with aclosing(method(await Visit.begin(request), asked)) as made:
                    async for reply in made:
                        yield reply

            return _Envelopes(_enveloped(replies()))

        return _named_after(method, handle)

    return wrap


def client_stream[M: Message](
    kind: type[M],
) -> Callable[[Callable[[Visit, AsyncGenerator[M]], Awaitable[Reply]]], Handler]:
    def wrap(method: Callable[[Visit, AsyncGenerator[M]], Awaitable[Reply]]) -> Handler:
        async def handle(request: Request) -> Response:
            async def reply() -> AsyncGenerator[Reply]:
                async with aclosing(_messages(request, kind)) as messages:
                    yield await method(await Visit.begin(request), messages)

            return Response(b"".join([each async for each in _enveloped(reply())]), media_type=_Envelopes.media_type)

        return _named_after(method, handle)

    return wrap


def _named_after(method: Callable[..., object], handler: Handler) -> Handler:
    """For the audit log."""
    handler.__name__ = method.__name__
    return handler


async def _messages[M: Message](request: Request, kind: type[M]) -> AsyncGenerator[M]:
    unread = bytearray()
    async for data in body(request):
        unread += data
        while len(unread) >= _ENVELOPE.size:
            compressed, length = _ENVELOPE.unpack_from(unread)
            if compressed:
                raise Unsupported("compressed messages")
            if len(unread) < (end := _ENVELOPE.size + _limit(length)):
                break
            yield checked(kind, bytes(unread[_ENVELOPE.size : end]))
            del unread[:end]
    if unread:
        raise InvalidError("The request ended in the middle of a message.")


async def _enveloped(replies: AsyncGenerator[Reply]) -> AsyncGenerator[bytes]:
    """A stream's error is in its last envelope, whenever it comes."""
    end: Reply = {}
    under_way = False
    try:
        async with aclosing(replies):
            async for reply in replies:
                under_way = True
                yield _envelope(0, reply)
    except HutchError as error:
        end["error"] = connect_error(error, under_way)[1]
    except DeadlineExceeded as error:
        end["error"] = {"code": "deadline_exceeded", "message": str(error)}
    yield _envelope(_END, end)


def _envelope(flags: int, reply: Reply) -> bytes:
    return _ENVELOPE.pack(flags, len(content := to_json(reply))) + content


def _limit(size: int) -> int:
    if size > _LONGEST_MESSAGE:
        raise TooLargeError(f"The message is over the limit of {format_size(_LONGEST_MESSAGE)}.")
    return size
