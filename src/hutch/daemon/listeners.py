"""The sockets that the API is served on."""

import errno
import socket

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..home import Home
from ..host.config import DEFAULT_PORT, Server
from ..models.errors import HostError
from ..telemetry.logs import log

BACKLOG = 4096
MAX_HEAD = 64 << 10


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


def listen_on_tcp(settings: Server) -> socket.socket | None:
    """None if another program, such as another home's daemon, has the default port and no other was asked for."""
    port = DEFAULT_PORT if settings.port is None else settings.port
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if settings.port is not None or error.errno != errno.EADDRINUSE:
            raise HostError(f"Cannot listen: {error.strerror}. Choose another port with HUTCH_PORT.") from error
        log.warning("the default port is taken; serving the Unix socket only", port=port)
        return None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class BoundedHttp(HttpToolsProtocol):
    """uvicorn's fast parser has no limit on the size of a request's line and headers."""

    _head_size: int | None = 0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_size is not None:
            self._head_size += len(data)
            if self._head_size > MAX_HEAD and not self.transport.is_closing():
                self.send_400_response(f"The request's line and headers are over the limit of {MAX_HEAD} bytes.")

    def on_message_begin(self) -> None:
        self._head_size = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_size = None
        if len(self.url) + sum(len(name) + len(value) for name, value in self.headers) > MAX_HEAD:
            raise ValueError("head too large")
        super().on_headers_complete()
