"""HTTP for the asynchronous client."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator

import aiohttp
from yarl import URL

from ..guest.framing import CHUNK, MAX_PAYLOAD
from ..models.errors import HutchError, UnavailableError
from .endpoint import Endpoint
from .transport import CONNECT_SECONDS, Body, Interrupted


class _Reply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status

    def header(self, name: str) -> str | None:
        return self._response.headers.get(name)

    async def read(self, size: int) -> bytes:
        with _interruptions():
            try:
                return await self._response.content.readexactly(size)
            except asyncio.IncompleteReadError as ended:
                return ended.partial

    async def read_some(self) -> bytes:
        with _interruptions():
            return await self._response.content.readany()

    async def read_all(self) -> bytes:
        with _interruptions():
            return await self._response.content.read()

    def close(self) -> None:
        self._response.close()


class AsyncTransport:
    """Has a session for each event loop that uses it."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, object]] = {}

    async def request(self, method: str, target: str, headers: dict[str, str], body: Body, seconds: float) -> _Reply:
        failures: list[Exception] = []

        async def pieces(source: Iterator[bytes]) -> AsyncIterator[bytes]:
            try:
                while (data := await self.offload(lambda: next(source, None))) is not None:
                    yield data
            except Exception as error:
                failures.append(error)  # aiohttp would report it as a lost connection.
                raise

        session = await self._session()
        url = URL((self._endpoint.url or "http://localhost") + target, encoded=True)
        data = body if body is None or isinstance(body, bytes) else pieces(body)
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=seconds)
        try:
            with _interruptions():
                return _Reply(await session.request(method, url, headers=headers, data=data, timeout=timeout))
        except Interrupted:
            if failures:
                raise failures[0] from None
            raise

    async def websocket(self, target: str) -> aiohttp.ClientWebSocketResponse:
        session, url = await self._session(), URL((self._endpoint.url or "http://localhost") + target, encoded=True)
        with _interruptions():
            try:
                async with asyncio.timeout(CONNECT_SECONDS):
                    return await session.ws_connect(url, headers=self._endpoint.headers, max_msg_size=2 * MAX_PAYLOAD)
            except aiohttp.WSServerHandshakeError as error:
                kind = UnavailableError if error.status in (429, 502, 503, 504) else HutchError
                raise kind(f"{self._endpoint} answered {error.status} to a WebSocket.") from None

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def offload[R](self, work: Callable[[], R]) -> R:
        running = asyncio.ensure_future(asyncio.to_thread(work))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            await asyncio.wait([running])  # The caller is about to close what the thread is using.
            raise

    async def _session(self) -> aiohttp.ClientSession:
        loop = asyncio.get_running_loop()
        if loop not in self._sessions:
            keeper = self._keep_session(loop)
            self._sessions[loop] = await anext(keeper), keeper
        return self._sessions[loop][0]

    async def _keep_session(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[aiohttp.ClientSession]:
        """A generator, because a loop closes those when it ends: callers then have nothing to close."""
        path, tls = self._endpoint.socket, self._endpoint.tls if self._endpoint.is_secure else True
        connector = aiohttp.UnixConnector(path, limit=0) if path else aiohttp.TCPConnector(limit=0, ssl=tls)
        async with aiohttp.ClientSession(connector=connector, read_bufsize=CHUNK, auto_decompress=False) as session:
            try:
                yield session
            finally:
                del self._sessions[loop]


@contextlib.contextmanager
def _interruptions() -> Iterator[None]:
    try:
        yield
    except (OSError, aiohttp.ClientError) as error:
        raise Interrupted(str(error) or type(error).__name__) from error
