"""A connection that a WebSocket carries. `api.routes.ports` has the protocol."""

import contextlib
import json
from collections.abc import Iterator

import aiohttp

from ...models.errors import from_problem
from ...models.records import END_OF_DIRECTION


class WebSocketWire:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._socket = socket
        self._ended = self._finished = False

    async def receive(self) -> bytes:
        """Raises a HutchError if the connection could not be made."""
        message = await self._socket.receive()
        if message.type == aiohttp.WSMsgType.BINARY:
            return bytes(message.data)
        if message.type != aiohttp.WSMsgType.TEXT:
            raise ConnectionResetError
        if message.data != END_OF_DIRECTION:
            raise from_problem(json.loads(message.data))
        self._ended = True
        return b""

    async def send(self, data: bytes) -> None:
        with _as_a_reset():
            await self._socket.send_bytes(data)

    async def finish(self) -> None:
        with _as_a_reset():
            await self._socket.send_str(END_OF_DIRECTION)
        self._finished = True

    async def __aenter__(self) -> WebSocketWire:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if not kind and self._ended and self._finished:
                await self._socket.receive()  # The daemon closes it once the guest has everything.
        finally:
            await self._socket.close()


@contextlib.contextmanager
def _as_a_reset() -> Iterator[None]:
    try:
        yield
    except aiohttp.ClientError:
        raise ConnectionResetError from None
