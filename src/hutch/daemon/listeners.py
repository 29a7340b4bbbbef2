"""The home's socket, and the HTTP that is spoken on every socket."""

import asyncio
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from ..home import Home
from ..host.ports import BACKLOG

MAX_HEAD = 64 << 10
HEAD_SECONDS = 30


def listen_locally(home: Home) -> socket.socket:
    """Takes the place of the last daemon's socket in one step: clients wait for a daemon as long as it is there."""
    draft = home.socket.with_suffix(".new")
    draft.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(draft))
    draft.chmod(0o600)
    listener.listen(BACKLOG)
    draft.rename(home.socket)
    return listener


class AbortableWebSocket(WebSocketsSansIOProtocol):
    async def run_asgi(self) -> None:
        self.scope["abort"] = self.transport.abort  # type: ignore[typeddict-unknown-key]
        await super().run_asgi()


class BoundedHttp(HttpToolsProtocol):
    """uvicorn's fast parser has no limit on the size of a request's line and headers, or the time that they take."""

    _head_size: int | None = 0
    _deadline: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()

    def _start_deadline(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self._head_size is not None:
            self._head_size += len(data)
            self._start_deadline()
            if self._head_size > MAX_HEAD and not self.transport.is_closing():
                self.send_400_response(f"The request's line and headers are over the limit of {MAX_HEAD} bytes.")

    def on_message_begin(self) -> None:
        self._head_size = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._head_size = self._deadline = None
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEAD:
            raise ValueError("head too large")
        self.scope["abort"] = self.transport.abort  # type: ignore[typeddict-unknown-key]
        super().on_headers_complete()
