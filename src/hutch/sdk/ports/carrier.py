"""Carries connections between this machine and a sandbox, on a thread and an event loop of its own."""

import asyncio
import contextlib
import socket
import threading
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial

from ...models.errors import (
    ConflictError,
    HutchError,
    InvalidError,
    NotFoundError,
    NotRunningError,
    UnreachableError,
)
from ...wire import SocketWire, Wire, end, join
from ..async_transport import AsyncTransport
from ..client import PASSING, Client, new_id
from ..endpoint import Endpoint
from .handle import OnError
from .websocket import WebSocketWire

Open = Callable[[contextlib.AsyncExitStack], Awaitable[Wire]]
_CHECK_SECONDS, _RETRY_SECONDS, _CONNECT_SECONDS = 2, 0.25, 30
_BACKLOG = 1024


class Carrier(threading.Thread, ABC):
    address: tuple[str, int]

    def __init__(self, endpoint: Endpoint, path: str, on_error: OnError | None) -> None:
        super().__init__(name="hutch-ports", daemon=True)
        self.failure: Exception | None = None
        self._transport = AsyncTransport(endpoint)
        self._client, self._path, self._on_error = Client(endpoint, self._transport), path, on_error
        self._client.has_answered = True
        self._connections: set[asyncio.Task[None]] = set()
        self._opened = threading.Event()
        self._cancel: Callable[[], object] = lambda: None

    def open(self) -> None:
        self.start()
        self._opened.wait()
        if self.failure:
            raise self.failure

    def stop(self) -> None:
        cancel, self._cancel = self._cancel, lambda: None
        with contextlib.suppress(RuntimeError):  # Its loop has ended, or this is its own thread.
            cancel()
            self.join()

    def run(self) -> None:
        try:
            asyncio.run(self._run())
        except asyncio.CancelledError:
            pass
        except Exception as error:
            self.failure = error
        self._opened.set()

    @abstractmethod
    async def _serve(self) -> None:
        """Sets `_opened` once it takes connections."""

    async def _run(self) -> None:
        task = asyncio.current_task()
        assert task
        self._cancel = partial(asyncio.get_running_loop().call_soon_threadsafe, task.cancel)
        try:
            await self._serve()
        finally:
            await end(*self._connections)

    def _carry(self, first: Open, second: Open) -> None:
        """If the second cannot be opened, the first is reset."""

        async def carry() -> None:
            try:
                async with contextlib.AsyncExitStack() as undo:
                    await join(await first(undo), await second(undo))
            except HutchError as error:
                if self._on_error:
                    self._on_error(error)
            except OSError:  # One end was reset, and so the other is.
                pass

        self._connections.add(task := asyncio.create_task(carry()))
        task.add_done_callback(self._connections.discard)

    async def _remote(self, path: str, undo: contextlib.AsyncExitStack) -> Wire:
        opened = await self._client.persist(partial(self._transport.websocket, f"/api/v1{self._path}/{path}"))
        return await undo.enter_async_context(WebSocketWire(opened))


class Forwarder(Carrier):
    def __init__(
        self, endpoint: Endpoint, path: str, port: int, local: tuple[str, int], on_error: OnError | None
    ) -> None:
        super().__init__(endpoint, path, on_error)
        self._port, self._local = checked_port(port), (local[0], local[1] and checked_port(local[1]))

    async def _serve(self) -> None:
        await self._check_sandbox()
        host, port = self._local
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server(self._local, family=family, backlog=_BACKLOG)
        except OSError as error:
            raise ConflictError(f"Cannot listen on {host}:{port}: {str(error.strerror).partition(' (')[0]}.") from None
        with listener:
            listener.setblocking(False)
            self.address = listener.getsockname()[:2]
            accepting = asyncio.create_task(self._accept(listener))
            self._opened.set()
            try:
                while True:
                    await asyncio.sleep(_CHECK_SECONDS)
                    with contextlib.suppress(UnreachableError, *PASSING):
                        await self._check_sandbox()
            finally:
                await end(accepting)

    async def _check_sandbox(self) -> None:
        info = await self._client.call("GET", self._path)
        if info["state"] == "destroyed":
            raise NotRunningError(f"Sandbox {info['name'] or info['id']} was destroyed: {info['reason']}.")

    async def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                wire = SocketWire((await asyncio.get_running_loop().sock_accept(listener))[0])
            except OSError:  # There is no descriptor to spare just now.
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._carry(partial(_entered, wire), partial(self._remote, f"ports/{self._port}"))


class Tunneller(Carrier):
    def __init__(
        self, endpoint: Endpoint, path: str, port: int, local: tuple[str, int], on_error: OnError | None
    ) -> None:
        super().__init__(endpoint, f"{path}/tunnels/{new_id()}", on_error)
        self.address, self._local = ("127.0.0.1", checked_port(port)), (local[0], checked_port(local[1]))

    async def _serve(self) -> None:
        await self._client.call("PUT", self._path, {"port": self.address[1], "replace": True})
        self._opened.set()
        try:
            cursor = 0
            while True:
                try:
                    cursor = await self._take_waiting(cursor)
                except (UnreachableError, *PASSING):
                    await asyncio.sleep(_RETRY_SECONDS)
        finally:
            with contextlib.suppress(HutchError, TimeoutError):  # It then closes by itself.
                async with asyncio.timeout(_CHECK_SECONDS):
                    await self._client.call("DELETE", self._path, patience=0)

    async def _take_waiting(self, cursor: int) -> int:
        try:
            numbers = (await self._client.send("GET", self._path, query={"cursor": cursor}))["connections"]
        except NotFoundError:  # After a restore, or a long silence. It ends here if another has its port.
            await self._client.send("PUT", self._path, {"port": self.address[1]})
            return 0
        for number in numbers:
            self._carry(partial(self._remote, str(number)), self._connect)
        return int(max(numbers, default=cursor))

    async def _connect(self, undo: contextlib.AsyncExitStack) -> Wire:
        try:
            peer = await asyncio.to_thread(socket.create_connection, self._local, _CONNECT_SECONDS)
        except OSError as error:
            raise ConflictError(
                f"Cannot connect to {self._local[0]}:{self._local[1]}: {error.strerror or error}."
            ) from None
        return await _entered(SocketWire(peer), undo)


async def _entered(wire: SocketWire, undo: contextlib.AsyncExitStack) -> Wire:
    return await undo.enter_async_context(wire)


def checked_port(port: object) -> int:
    if type(port) is not int or not 1 <= port <= 65535:
        raise InvalidError(f"{port!r:.50} is not a port; give a number from 1 to 65535.")
    return port
