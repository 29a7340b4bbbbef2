"""HTTP for the blocking client. Its coroutines block instead of suspending.

It uses http.client, which adds little to the start of the CLI or to a request.
"""

import contextlib
import http.client
import os
import select
import socket
import time
from collections.abc import Callable, Iterator
from urllib.parse import urlsplit

from ..models.errors import UnreachableError
from .endpoint import Endpoint
from .transport import CONNECT_SECONDS, Body, Interrupted

_KEPT_IDLE = 16
_SEND_BUFFER = 4 << 20


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, path: str) -> None:
        super().__init__("localhost")
        self._path = path

    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self.sock.settimeout(CONNECT_SECONDS)
        self.sock.connect(self._path)


class _Reply:
    def __init__(self, connection: http.client.HTTPConnection, idle: list[http.client.HTTPConnection]) -> None:
        self._connection, self._idle = connection, idle
        self._response = connection.getresponse()
        self._broken = False
        self.status = self._response.status

    def header(self, name: str) -> str | None:
        return self._response.getheader(name)

    async def read(self, size: int | None) -> bytes:
        return self._guarded(lambda: self._response.read(size))

    async def read_some(self) -> bytes:
        return self._guarded(lambda: self._response.read1(1 << 18))

    def _guarded(self, read: Callable[[], bytes]) -> bytes:
        self._broken = True
        with _interruptions():
            data = read()
        self._broken = False
        return data

    async def read_all(self) -> bytes:
        return await self.read(None)

    def close(self) -> None:
        if self._response.isclosed() and not self._broken and self._connection.sock and len(self._idle) < _KEPT_IDLE:
            self._idle.append(self._connection)
        else:
            self._response.close()
            self._connection.close()


class BlockingTransport:
    """Safe to share between threads, and across a fork."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._socket, self._url = endpoint, endpoint.socket, urlsplit(endpoint.url)
        self._idle: list[http.client.HTTPConnection] = []
        os.register_at_fork(after_in_child=self._idle.clear)

    async def request(self, method: str, target: str, headers: dict[str, str], body: Body, seconds: float) -> _Reply:
        connection = self._take()
        try:
            with _interruptions():
                if not connection.sock:
                    connection.connect()
                connection.sock.settimeout(seconds)
                connection.putrequest(method, self._url.path + target, skip_accept_encoding=True)
                if isinstance(body, bytes):
                    headers = headers | {"Content-Length": str(len(body))}
                elif body:
                    headers = headers | {"Transfer-Encoding": "chunked"}
                for name, value in headers.items():
                    connection.putheader(name, value)
                connection.endheaders(body if isinstance(body, bytes) else None)
            if body and not isinstance(body, bytes):
                _send_chunks(connection, body)
            with _interruptions():
                return _Reply(connection, self._idle)
        except BaseException:
            connection.close()
            raise

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def offload[R](self, work: Callable[[], R]) -> R:
        return work()

    def _take(self) -> http.client.HTTPConnection:
        with contextlib.suppress(IndexError):
            while _has_news(connection := self._idle.pop()):  # The daemon has closed it.
                connection.close()
            return connection
        if self._socket:
            return _UnixConnection(self._socket)
        host, port = str(self._url.hostname), self._url.port
        if self._endpoint.is_secure:
            return http.client.HTTPSConnection(host, port, timeout=CONNECT_SECONDS, context=self._endpoint.tls)
        return http.client.HTTPConnection(host, port, timeout=CONNECT_SECONDS)


def _send_chunks(connection: http.client.HTTPConnection, body: Iterator[bytes]) -> None:
    """By hand, because http.client copies each chunk and cannot tell the body's errors from the socket's."""
    for data in body:
        if data:
            with _interruptions():
                for part in (b"%x\r\n" % len(data), data, b"\r\n"):
                    connection.sock.sendall(part)
    with _interruptions():
        connection.sock.sendall(b"0\r\n\r\n")


def _has_news(connection: http.client.HTTPConnection) -> bool:
    poll = select.poll()
    poll.register(connection.sock, select.POLLIN)
    return bool(poll.poll(0))


@contextlib.contextmanager
def _interruptions() -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise UnreachableError(
            "Only root can use the daemon's socket. Use sudo, or set HUTCH_URL and HUTCH_TOKEN."
        ) from error
    except (OSError, http.client.HTTPException) as error:
        raise Interrupted(str(error) or type(error).__name__) from error
