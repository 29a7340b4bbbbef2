"""The daemon's side of the egress process: starts it, finds it again, and keeps it told."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any

from .. import wire
from ..host import namespaces, programs
from ..host.backoff import attempts
from ..host.cache import content_key
from ..host.processes import HostProcess
from ..models import rules
from ..models.errors import HutchError
from ..telemetry.logs import log
from .hub import Hub
from .orders import LONGEST_LINE, Grant, Secret, Settings, line

# When it happened, the sandbox, its type and its message.
Report = tuple[datetime, str, str, str]
_CONFIRM_SECONDS = 20
_ROTATE_AT = 8 << 20


class Gateway:
    """Orders take effect in their order. A link that has no grant yet reaches nothing, so few need waiting for."""

    def __init__(self, hub: Hub, directory: Path, settings: Settings) -> None:
        self.on_events: Callable[[list[Report]], Awaitable[None]] | None = None
        self._hub, self.settings = hub, settings
        self._socket, self._record, self._log = (directory / f"egress.{kind}" for kind in ("sock", "json", "log"))
        self._grants: dict[str, Grant] = {}
        self._secrets: dict[str, Secret] = {}
        self._process: HostProcess | None = None
        self._orders: asyncio.StreamWriter | None = None
        self._numbers = count()
        self._in_flight: dict[str, bool] = {}
        self._unconfirmed: dict[int, asyncio.Event] = {}

    def grant(self, address: str, grant: Grant) -> None:
        self._grants[address] = grant
        self._send("grant", address=address, grant=grant)

    def revoke(self, address: str) -> None:
        self._grants.pop(address, None)
        self._send("revoke", address=address)

    def set_secret(self, key: str, secret: Secret | None) -> None:
        self._secrets.pop(key, None)
        if secret:
            self._secrets[key] = secret
        self._send("secret", key=key, secret=secret)

    async def end_connections(self, address: str) -> None:
        self._send("end_connections", address=address)
        await self.confirm()

    async def in_flight(self, address: str) -> bool:
        self._in_flight[address] = True
        self._send("report_in_flight", address=address)
        await self.confirm()
        return self._in_flight.pop(address, True)

    async def confirm(self) -> bool:
        """Returns when nothing happens any more against the orders so far: True if the process has said so."""
        if not self._orders:  # The next one starts with all of them.
            return False
        confirmed = self._unconfirmed[number := next(self._numbers)] = asyncio.Event()
        self._send("confirm", number=number)
        try:
            await asyncio.wait_for(confirmed.wait(), _CONFIRM_SECONDS)
        except TimeoutError:
            log.error("the egress process does not answer; replacing it")
            if self._process:
                self._process.signal(signal.SIGKILL)
        finally:
            del self._unconfirmed[number]
        return confirmed.is_set()

    async def open(self) -> asyncio.StreamReader:
        """Call it once every live sandbox has its grant: the process drops those that it is not told of."""
        self._process = self._process or self._find()
        try:
            if not self._process or json.loads(self._record.read_bytes())["edition"] != _edition():
                raise ConnectionRefusedError
            return await self._connect()
        except OSError:
            await self.stop()
            await self._start()
            return await self._connect()

    async def keep_running(self, replies: asyncio.StreamReader | None) -> None:
        """From what `open` returned. Replaces the process if it dies."""
        async for _ in attempts(float("inf"), first=0.01, longest=1):
            try:
                await self._listen(replies or await self.open())
                log.error("the egress process has ended; starting another", log=str(self._log))
            except (OSError, HutchError, ValueError) as error:
                log.error("the egress process cannot be used", error=str(error))
            replies = None
            await self.stop()

    async def stop(self) -> None:
        """Cuts every sandbox's connections."""
        if process := self._process or self._find():
            self._process = process
            process.signal(signal.SIGKILL)
            await process.wait()
        self.detach()
        self._record.unlink(missing_ok=True)
        self._socket.unlink(missing_ok=True)

    def detach(self) -> None:
        if self._orders:
            self._orders.close()
        if self._process:
            self._process.close()
        self._process = self._orders = None
        for confirmed in self._unconfirmed.values():
            confirmed.set()

    def _send(self, order: str, **arguments: Any) -> None:
        if self._orders and not self._orders.is_closing():
            self._orders.write(line(order, **arguments))

    def _find(self) -> HostProcess | None:
        with contextlib.suppress(OSError, ValueError):  # A power cut may have left the record empty.
            record = json.loads(self._record.read_bytes())
            return HostProcess(record["pid"], record["started"])
        return None

    async def _start(self) -> None:
        def in_thread() -> None:
            with contextlib.ExitStack() as undo, _short_path(self._socket) as path:
                control = undo.enter_context(socket.create_server(path, family=socket.AF_UNIX))
                self._socket.chmod(0o600)
                descriptors = [control.fileno(), *vars(self._hub.open_taps(undo)).values()]
                if self._log.exists() and self._log.stat().st_size > _ROTATE_AT:
                    self._log.unlink()
                # It waits for its record, or a crash just now would leave one that no daemon could find.
                started = subprocess.Popen(
                    [sys.executable, "-P", "-m", f"{__package__}.egress", *map(str, descriptors)],
                    stdin=subprocess.PIPE,
                    stdout=(output := undo.enter_context(self._log.open("ab"))),
                    stderr=output,
                    pass_fds=descriptors,
                    cwd="/",
                    env=programs.CLEAN_ENVIRONMENT,
                    start_new_session=True,
                )
            assert started.stdin
            with started.stdin as go_ahead:
                self._process, started.returncode = HostProcess(started.pid), 0  # The handle reaps it.
                self._record.write_text(
                    json.dumps({"pid": started.pid, "started": self._process.started, "edition": _edition()})
                )
                go_ahead.write(b"\n")

        starting = asyncio.ensure_future(namespaces.in_new_thread(in_thread))
        try:
            await asyncio.shield(starting)
        finally:
            await asyncio.wait([starting])

    async def _connect(self) -> asyncio.StreamReader:
        with _short_path(self._socket) as path:
            replies, self._orders = await asyncio.open_unix_connection(path, limit=LONGEST_LINE)
        self._send("take_over", settings=self.settings, secrets=self._secrets, grants=self._grants)
        return replies

    async def _listen(self, replies: asyncio.StreamReader) -> None:
        while (text := await replies.readline()).endswith(b"\n"):
            kind, arguments = json.loads(text)
            if kind == "confirmed" and (confirmed := self._unconfirmed.get(arguments["number"])):
                confirmed.set()
            elif kind == "in_flight" and arguments["address"] in self._in_flight:
                self._in_flight[arguments["address"]] = arguments["any"]
            elif kind == "events" and self.on_events:
                events = arguments["events"]
                with contextlib.suppress(HutchError):  # No room for them is no reason to cut connections.
                    await self.on_events([(datetime.fromtimestamp(at, UTC), s, t, m) for _, at, s, t, m in events])
                self._send("seen", number=events[-1][0])


@contextlib.contextmanager
def _short_path(path: Path) -> Iterator[str]:
    """That of a socket has a limit."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


@cache
def _edition() -> str:
    """A process that runs other code than this daemon's is replaced."""
    files = [*sorted(Path(__file__).parent.rglob("*.py")), Path(wire.__file__), Path(rules.__file__)]
    return content_key(*(file.read_bytes() for file in files))
