"""One daemon's life, from taking the home's lock to giving it up."""

import asyncio
import contextlib
import fcntl
import gc
import os
import resource
import secrets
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
from ..host.durable import write_durably
from ..host.ports import BACKLOG, listen_for_previews, listen_on_tcp, url_of
from ..models.errors import HostError
from ..sandboxes.service import DEFAULT_PROJECT, open_sandboxes
from ..sandboxes.workshop import Supplies
from ..store import tokens
from ..store.database import Database
from ..tasks.service import Tasks
from ..telemetry import logs
from .detach import detach
from .listeners import BoundedHttp, listen_locally
from .stalls import restart_on_a_stall

_LOCK_SECONDS = 60
_KEEP_ALIVE_SECONDS = 600


def serve(home: Home, config: Config, supplies: Supplies, in_background: bool) -> int:
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(home.lock, os.O_RDWR | os.O_CREAT, 0o600)
    if not _take_lock(home, lock):
        if in_background:
            return 0
        raise HostError(f"A daemon is already running in {home.path}.")
    ready = detach(home) if in_background else lambda: None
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

    tcp = listen_on_tcp(config.server)
    url = url_of(tcp) if tcp else None
    for_previews = listen_for_previews(config.previews, home.preview_port)
    previews = (config.previews.url or f"http://*.localhost:{for_previews.getsockname()[1]}").rstrip("/")
    async with (
        open_sandboxes(home, config, supplies) as sandboxes,
        serving_previews(for_previews, previews, sandboxes),
        Tasks(home, sandboxes).running() as tasks,
    ):
        projects = await _load_tokens(home, sandboxes.database)
        node = Node(sandboxes, tasks, url, previews, shut_down)
        app = Gate(node, projects, config.server.requests_per_second)
        server = _Server(app, stopping)
        serving = asyncio.create_task(server.serve([listen_locally(home), *([tcp] if tcp else [])]))
        restart_on_a_stall(home, config)
        gc.freeze()  # Or each full collection would walk all that was imported, in the middle of some request.
        ready()
        tasks.go_on()
        logs.log.info("serving", socket=str(home.socket), url=url, pid=os.getpid())
        await serving
    logs.log.info("stopped")
    sys.stderr.flush()


async def _load_tokens(home: Home, database: Database) -> dict[str, str]:
    """Removing the token's file and restarting is how to replace it."""
    projects = await database.run(tokens.projects_by_digest)
    if not projects or not home.token.exists():
        token = f"hutch_{secrets.token_urlsafe(32)}"
        home.token.unlink(missing_ok=True)
        await database.run(tokens.replace, DEFAULT_PROJECT, "admin", token.encode())
        write_durably(home.token, token)
        projects = await database.run(tokens.projects_by_digest)
    return projects


class _Server(uvicorn.Server):
    def __init__(self, app: Gate, stopping: asyncio.Event) -> None:
        super().__init__(
            uvicorn.Config(
                app,
                http=BoundedHttp,
                ws="websockets-sansio",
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
