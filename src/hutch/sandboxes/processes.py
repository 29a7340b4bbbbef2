"""Processes in a sandbox. The agent owns them; the daemon checks what it says and passes it on."""

import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass
from types import NoneType

from ..guest.framing import OFFSET, Kind
from ..host.backoff import attempts
from ..models.errors import ConflictError, GuestError
from ..models.records import InputPosition, ProcessInfo
from ..models.requests import SendSignal, StartProcess, TerminalSize
from ..telemetry.metrics import CREATE
from .channel import Arguments, Channel, at_once, parse
from .sandbox import Sandbox

# Last of all comes how the process stands.
type Output = AsyncGenerator[Piece | ProcessInfo]
_INPUT_SECONDS = 600


@dataclass(slots=True)
class Piece:
    """A frame of output, or a beat, which has no `start`."""

    kind: Kind
    payload: bytes

    def __post_init__(self) -> None:
        if self.kind != Kind.BEAT and len(self.payload) < OFFSET.size:
            raise GuestError("The sandbox's agent sent output without an offset.")

    @property
    def start(self) -> int:
        return int(OFFSET.unpack_from(self.payload)[0])

    @property
    def end(self) -> int:
        return self.start + len(self.payload) - OFFSET.size

    @property
    def data(self) -> bytes:
        return self.payload[OFFSET.size :]


@dataclass
class RunningProcess(ProcessInfo):
    """With what it was started with."""

    words: str | list[str] | None
    cwd: str | None
    env: dict[str, str]


def start_arguments(request: StartProcess) -> Arguments:
    request.id = request.id or secrets.token_hex(8)
    terminal = [request.pty.rows, request.pty.columns] if request.pty else None
    return {name: value for name, value in request if name != "pty"} | {"terminal": terminal}


async def start(sandbox: Sandbox, request: StartProcess) -> ProcessInfo:
    return await sandbox.channel.call("start", start_arguments(request), ProcessInfo)


def execute(channel: Channel, request: StartProcess) -> Output:
    """Starts it and follows it to its end, in one round trip."""
    return _output(channel, "exec", start_arguments(request))


def output(sandbox: Sandbox, id: str, offset: int, follow: bool, viewer: str | None) -> Output:
    return _output(sandbox.channel, "output", {"id": id, "offset": offset, "follow": follow, "viewer": viewer})


async def describe(sandbox: Sandbox, id: str, wait: float, prefix: bool = False) -> ProcessInfo:
    return await sandbox.channel.call("process", {"id": id, "prefix": prefix, "wait": wait}, ProcessInfo)


async def describe_all(sandbox: Sandbox) -> list[ProcessInfo]:
    return await sandbox.channel.call("processes", {}, list[ProcessInfo])


async def running(sandbox: Sandbox, pid: int | None = None) -> list[RunningProcess]:
    return await sandbox.channel.call("running", {"pid": pid}, list[RunningProcess])


async def home_of(sandbox: Sandbox, user: str) -> str:
    return await sandbox.channel.call("home", {"user": user}, str)


async def write_all(sandbox: Sandbox, id: str, data: bytes, close: bool = False) -> bool:
    """Waits until the process has taken it. False if it has ended or closed its input first."""
    writer, offset = secrets.token_hex(8), 0
    async for _ in attempts(_INPUT_SECONDS):
        position = await write(sandbox, id, at_once(data[offset:]), writer, offset, close)
        if position.closed or (offset := position.offset) >= len(data):
            return position.offset >= len(data)
    raise ConflictError(f"The process has not read its input for {_INPUT_SECONDS} s.")


async def write(
    sandbox: Sandbox, id: str, data: AsyncIterable[bytes], writer: str | None, offset: int, close: bool
) -> InputPosition:
    arguments = {"id": id, "writer": writer or secrets.token_hex(8), "offset": offset, "close": close}
    position = await sandbox.channel.call("stdin", arguments, InputPosition, body=data)
    if position.offset < offset:
        raise GuestError("The sandbox's agent went back in the input.")
    return position


async def signal(sandbox: Sandbox, id: str, request: SendSignal) -> None:
    arguments = {"request": request.id or secrets.token_hex(8), "id": id, "name": request.signal}
    await sandbox.channel.call("signal", arguments, NoneType, seconds=60, urgent=True)


async def resize(sandbox: Sandbox, id: str, size: TerminalSize) -> None:
    await sandbox.channel.call("resize", {"id": id, **dict(size)}, NoneType)


async def _output(channel: Channel, call: str, arguments: Arguments) -> Output:
    async with aclosing(channel.stream(call, arguments, {Kind.STDOUT, Kind.STDERR, Kind.BEAT})) as frames:
        async for kind, payload in frames:
            if kind == Kind.RESULT:
                info = parse(ProcessInfo, payload)
                if info.exit_code is None and arguments.get("follow", True):
                    raise GuestError("The sandbox's agent ended the output of a process that is still running.")
                if channel.unused_since and info.exit_code is not None:
                    CREATE.labels("first_result").observe(time.monotonic() - channel.unused_since)
                    channel.unused_since = None
                yield info
            else:
                yield Piece(kind, payload)
