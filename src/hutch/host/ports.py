"""The TCP ports of the API and of previews."""

import contextlib
import errno
import socket
from pathlib import Path

from ..models.errors import HostError
from .config import DEFAULT_PORT, Previews, Server

BACKLOG = 4096
PREVIEW_PORT = 18122
# A client that acknowledges nothing for this long has gone, though it never said so.
_SILENCE_SECONDS = 60


def listen_on_tcp(settings: Server) -> socket.socket | None:
    """None if another program, such as another home's daemon, has the default port and no other was asked for."""
    port = DEFAULT_PORT if settings.port is None else settings.port
    try:
        return _listen(settings.host, port)
    except OSError as error:
        if settings.port is not None or error.errno != errno.EADDRINUSE:
            raise HostError(f"Cannot listen: {error.strerror}. Set HUTCH_PORT, or `port` under [server].") from error
        return None


def listen_for_previews(settings: Previews, memory: Path) -> socket.socket:
    """Unless a port is set, it is the one of last time if that is free, so that URLs outlive a restart."""
    try:
        if settings.port is not None:
            return _listen(settings.host, settings.port)
        with contextlib.suppress(OSError, ValueError):
            return _listen(settings.host, int(memory.read_text()))
        try:
            listener = _listen(settings.host, PREVIEW_PORT)
        except OSError:
            listener = _listen(settings.host, 0)
    except OSError as error:
        raise HostError(f"Cannot listen for previews: {error.strerror}. See [previews] in hutch.toml.") from error
    with contextlib.suppress(OSError):  # The disk is full.
        memory.write_text(str(listener.getsockname()[1]))
    return listener


def _listen(host: str, port: int) -> socket.socket:
    listener = socket.create_server(
        (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=BACKLOG
    )
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_SECONDS)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_SECONDS * 1000)
    return listener


def url_of(listener: socket.socket, scheme: str = "http", name: str | None = None) -> str:
    """`name` is what others call the host."""
    host, port = listener.getsockname()[:2]
    host = name or (socket.gethostname() if host in ("0.0.0.0", "::") else host)
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
