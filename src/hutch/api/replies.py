"""JSON, problems and streams."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..guest.framing import MEDIA_TYPE, Kind, frame
from ..models.errors import AuthError, HutchError
from ..models.records import to_json

BYTES = "application/octet-stream"
BYTES_IN: dict[str, Any] = {"requestBody": {"content": {BYTES: {"schema": {"type": "string", "format": "binary"}}}}}


class Json(Response):
    """Routes return these rather than bare records, which FastAPI would validate a second time."""

    media_type = "application/json"

    def render(self, content: object) -> bytes:
        return to_json(content)


def done() -> Response:
    return Response(status_code=204)


def problem(error: HutchError) -> Response:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if isinstance(error, AuthError):
        headers["WWW-Authenticate"] = "Bearer"
    return Json(error.to_problem(), error.status, headers, "application/problem+json")


class Stream(Response):
    """Sends pieces as they come, and stops making them as soon as the client goes.

    The status waits for the first piece, so a refusal is an ordinary problem. After that, an error
    becomes the stream's `last_words`, or without any a cut connection.
    """

    media_type = BYTES

    def __init__(
        self, pieces: AsyncGenerator[bytes], status_code: int = 200, headers: dict[str, str] | None = None
    ) -> None:
        self._pieces = pieces
        self.status_code, self.background = status_code, None
        self.init_headers({"X-Content-Type-Options": "nosniff", **(headers or {})})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.current_task()
        assert sending

        async def stop_when_the_client_goes() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            sending.cancel()

        watcher = asyncio.create_task(stop_when_the_client_goes())
        try:
            async with aclosing(self._pieces):
                last = await self._send_pieces(scope, send)
        except asyncio.CancelledError:
            if not watcher.done() or sending.uncancel():
                raise
            return
        finally:
            watcher.cancel()
        if last is not None:
            await send({"type": "http.response.body", "body": last})

    async def _send_pieces(self, scope: Scope, send: Send) -> bytes | None:
        first = await anext(self._pieces, b"")
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        try:
            await send({"type": "http.response.body", "body": first, "more_body": True})
            async for piece in self._pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
        except HutchError as error:
            scope["late_status"] = error.status
            return self.last_words(error)
        return b""

    def last_words(self, error: HutchError) -> bytes | None:
        return None


class Frames(Stream):
    media_type = MEDIA_TYPE

    def last_words(self, error: HutchError) -> bytes:
        return frame(Kind.ERROR, to_json(error.to_problem()))


class EventStream(Stream):
    """Server-sent events."""

    media_type = "text/event-stream"

    def __init__(self, pieces: AsyncGenerator[bytes]) -> None:
        super().__init__(pieces, headers={"Cache-Control": "no-store", "X-Accel-Buffering": "no"})


class JsonStream(Stream):
    media_type = Json.media_type
