"""The API's TCP port."""

import errno
import socket

from ..models.errors import HostError
from .config import DEFAULT_PORT, Server

BACKLOG = 4096
# A client that acknowledges nothing for this long has gone, though it never said so.
_SILENCE_SECONDS = 60


def listen_on_tcp(settings: Server) -> socket.socket | None:
    """None if another program, such as another home's daemon, has the default port and no other was asked for."""
    port = DEFAULT_PORT if settings.port is None else settings.port
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if settings.port is not None or error.errno != errno.EADDRINUSE:
            raise HostError(f"Cannot listen: {error.strerror}. Set HUTCH_PORT, or `port` under [server].") from error
        return None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_SECONDS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_SECONDS * 1000)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
