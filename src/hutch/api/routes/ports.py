"""Ports, previews and tunnels.

A connection is a WebSocket. Binary messages are its bytes, and the text `end` ends one direction. Any other text is a
problem in JSON. A close before both directions have ended is a reset.
"""

import asyncio
import contextlib
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response, WebSocket
from starlette.websockets import WebSocketDisconnect

from ...models.access import CreatePreview, OpenTunnel
from ...models.errors import HutchError
from ...models.fields import ClientId
from ...models.records import END_OF_DIRECTION, Preview, to_json
from ...sandboxes import ports
from ...sandboxes.sandbox import Sandbox
from ...wire import Wire, copy, end, together
from ..context import USER, Offset, find, node, reach, service
from ..replies import Json, done

router = APIRouter(prefix="/sandboxes/{sandbox}", tags=["ports"])


@dataclass
class Waiting:
    connections: list[int]


@router.post("/previews", status_code=201, response_model=Preview)
async def create_preview(request: Request, sandbox: str, preview: CreatePreview) -> Response:
    """Whoever has the URL can reach that port, and wake the sandbox, until it expires."""
    return Json(service(request).previews.create(await find(request, sandbox), preview, node(request).previews), 201)


@router.websocket("/ports/{port}")
async def connect_to_port(socket: WebSocket, sandbox: str, port: Annotated[int, Path(ge=1, le=65535)]) -> None:
    await _carry(socket, sandbox, lambda found: ports.connect(found, port))


@router.put("/tunnels/{tunnel}", status_code=204)
async def open_tunnel(request: Request, sandbox: str, tunnel: ClientId, options: OpenTunnel) -> Response:
    """Listens on the guest's loopback. It closes by itself unless it is polled every two minutes."""
    await ports.open_tunnel(await reach(request, sandbox), tunnel, options)
    return done()


@router.get("/tunnels/{tunnel}", response_model=Waiting, dependencies=[USER])
async def poll_tunnel(request: Request, sandbox: str, tunnel: ClientId, cursor: Offset = 0) -> Response:
    """The numbers above `cursor` of the connections that wait to be taken. Waits up to 10 seconds for one."""
    return Json(Waiting(await ports.poll_tunnel(await find(request, sandbox), tunnel, cursor)))


@router.websocket("/tunnels/{tunnel}/{number}")
async def take_connection(socket: WebSocket, sandbox: str, tunnel: ClientId, number: int) -> None:
    await _carry(socket, sandbox, lambda found: ports.accept(found, tunnel, number))


@router.delete("/tunnels/{tunnel}", status_code=204)
async def close_tunnel(request: Request, sandbox: str, tunnel: ClientId) -> Response:
    await ports.close_tunnel(await find(request, sandbox), tunnel)
    return done()


async def _carry(
    socket: WebSocket, sandbox: str, connect: Callable[[Sandbox], AbstractAsyncContextManager[Wire]]
) -> None:
    with contextlib.suppress(OSError, WebSocketDisconnect, RuntimeError):  # The client has gone.
        await socket.accept()
        opened = False
        try:
            async with connect(await reach(socket, sandbox)) as guest:
                opened = True
                await _WebSocketWire(socket).join(guest)
        except HutchError as error:
            if not opened:
                await socket.send_text(to_json(error.to_problem()).decode())
        await socket.close()


class _WebSocketWire:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def join(self, guest: Wire) -> None:
        """Ends too if the client goes after it has ended its direction, while the guest says nothing."""
        outward = asyncio.create_task(copy(guest, self))

        async def inward() -> None:
            await copy(self, guest)
            leaving = asyncio.create_task(self._socket.receive())
            try:
                await asyncio.wait([leaving, outward], return_when=asyncio.FIRST_COMPLETED)
            finally:
                await end(leaving)
            if not outward.done():
                raise ConnectionResetError

        try:
            await together(inward(), asyncio.wait_for(outward, None))
        finally:
            await end(outward)

    async def receive(self) -> bytes:
        while (message := await self._socket.receive()).get("bytes") == b"":
            pass
        if not message.get("bytes") and message.get("text") != END_OF_DIRECTION:
            raise ConnectionResetError
        return bytes(message.get("bytes") or b"")

    async def send(self, data: bytes) -> None:
        await self._send({"bytes": data})

    async def finish(self) -> None:
        await self._send({"text": END_OF_DIRECTION})

    async def _send(self, content: dict[str, object]) -> None:
        try:
            await self._socket.send({"type": "websocket.send", **content})
        except WebSocketDisconnect, RuntimeError:
            raise ConnectionResetError from None
