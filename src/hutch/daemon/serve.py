"""One daemon's life, from taking the home's lock to giving it up."""

import asyncio
import contextlib
import fcntl
import gc
import os
import resource
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator

import uvicorn
import uvloop

from ..api.context import Node
from ..api.gate import Gate
from ..api.previews import serving_previews
from ..guest.framing import MAX_PAYLOAD
from ..home import Home
from ..host.config import Config
from ..host.ports import BACKLOG, listen_for_previews, listen_on_tcp, url_of
from ..models.errors import HostError
from ..operations.service import Operations
from ..sandboxes.service import open_sandboxes
from ..sandboxes.workshop import Supplies
from ..telemetry import logs
from . import systemd
from .detach import detach
from .listeners import AbortableWebSocket, BoundedHttp, listen_locally
from .stalls import restart_on_a_stall
from .tls import Tls, tls_for

_LOCK_SECONDS = 60
_KEEP_ALIVE_SECONDS = 600


def serve(home: Home, config: Config, supplies: Supplies, in_background: bool) -> int:
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(home.lock, os.O_RDWR | os.O_CREAT, 0o600)
    if not _take_lock(home, lock):
        if in_background:
            return 0
        raise HostError(f"A daemon is already running in {home.path}.")
    ready = detach(home) if in_background else systemd.say_ready
    systemd.mark_supervised(home)
    logs.configure()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_run(home, config, supplies, ready))
    return 0


def _take_lock(home: Home, lock: int) -> bool:
    """False if another daemon is serving. One that is still starting or stopping is waited for."""
    deadline = time.monotonic() + _LOCK_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        if home.is_served():
            return False
        time.sleep(0.02)
    raise HostError(f"A daemon holds {home.lock} but is not serving. See {home.log}.")


async def _run(home: Home, config: Config, supplies: Supplies, ready: Callable[[], None]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    def shut_down() -> None:
        home.socket.unlink(missing_ok=True)  # So that new clients do not wait for a daemon to come back.
        stopping.set()

    began, tcp = time.time(), listen_on_tcp(config.server)
    for_previews = listen_for_previews(config.previews, home.preview_port)
    tls, previews_tls = tls_for(tcp, config.server, config, home), tls_for(for_previews, config.previews, config, home)
    url = url_of(tcp, _scheme(tls), next(iter(config.server.tls_names), None) if tls else None) if tcp else None
    previews = config.previews.url or f"{_scheme(previews_tls)}://*.localhost:{for_previews.getsockname()[1]}"
    if previews_tls and not previews.startswith("https"):
        raise HostError("Previews are served with TLS beyond loopback, so `url` under [previews] must be https.")
    async with (
        open_sandboxes(home, config, supplies) as sandboxes,
        serving_previews(for_previews, previews, sandboxes, previews_tls.context if previews_tls else None),
        Operations(home, sandboxes).running() as operations,
    ):
        operations.health.certificate_ends = tls.ends if tls else None
        node = Node(sandboxes, operations.tasks, operations, supplies.cache, url, previews.rstrip("/"), shut_down)
        app = Gate(node, config.server.requests_per_second)
        listeners = [(listen_locally(home), None), *([(tcp, tls)] if tcp else [])]
        serving = asyncio.gather(*(_Server(app, stopping, secure).serve([each]) for each, secure in listeners))
        restart_on_a_stall(home, config)
        gc.freeze()  # Or each full collection would walk all that was imported, in the middle of some request.
        ready()
        operations.go_on(began)
        logs.log.info("serving", socket=str(home.socket), url=url, pid=os.getpid())
        await serving
    logs.log.info("stopped")
    sys.stderr.flush()


def _scheme(tls: Tls | None) -> str:
    return "https" if tls else "http"


class _Server(uvicorn.Server):
    def __init__(self, app: Gate, stopping: asyncio.Event, tls: Tls | None) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=BoundedHttp,
                ws=AbortableWebSocket,
                ws_max_size=MAX_PAYLOAD,
                ws_per_message_deflate=False,
                ws_ping_timeout=None,  # A pong waits behind whatever a slow reader has not taken.
                lifespan="off",
                interface="asgi3",
                log_config=None,
                access_log=False,
                proxy_headers=False,
                server_header=False,
                date_header=False,
                backlog=BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            )
        )
        self.config.load()
        self.config.ssl = tls.context if tls else None
        self._stopping = stopping

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    async def main_loop(self) -> None:
        """uvicorn's own wakes ten times a second."""
        await self._stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Cuts requests short rather than waiting: streams never end, and clients carry on with the next daemon."""
        for server in self.servers:
            server.close()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        if requests := set(self.server_state.tasks):
            _, unfinished = await asyncio.wait(requests, timeout=0.5)
            for request in unfinished:
                request.cancel()
            await asyncio.wait(requests)
