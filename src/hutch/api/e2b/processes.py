"""Commands and terminals, which E2B names by their PIDs."""

import base64
import secrets
import signal
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from pydantic import Base64Bytes
from starlette.requests import Request
from starlette.responses import Response

from ...guest.framing import Kind
from ...models.errors import ConflictError, FileError, InvalidError, NotFoundError
from ...models.fields import YEAR
from ...models.records import ProcessInfo
from ...models.requests import SendSignal, StartProcess, TerminalSize
from ...sandboxes import processes
from ..replies import done
from .connect import DeadlineExceeded, Reply, client_stream, server_stream, unary
from .routing import Message, Routes, native
from .visit import Visit

routes = Routes()
_SERVICE = "/process.Process/"
# Starts the ids of the commands that this interface has started.
_OURS = "e2b-"


class _Size(Message):
    cols: int
    rows: int


class _Terminal(Message):
    size: _Size

    @property
    def native(self) -> TerminalSize:
        return native(TerminalSize, rows=self.size.rows, columns=self.size.cols)


class _Command(Message):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Start(Message):
    process: _Command
    pty: _Terminal | None = None
    stdin: bool = True


class _Selector(Message):
    pid: int = 0


class _About(Message):
    process: _Selector


class _Resize(_About):
    pty: _Terminal


class _Signal(_About):
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL"]


class _Bytes(Message):
    stdin: Base64Bytes = b""
    pty: Base64Bytes = b""


class _Data(Message):
    input: _Bytes = _Bytes()


class _Input(_About, _Data):
    pass


class _InputEvent(Message):
    start: _About | None = None
    data: _Data | None = None


@routes.on("GET", "/health")
async def health(request: Request) -> Response:
    await Visit.begin(request)
    return done()


@routes.on("POST", f"{_SERVICE}Start")
@server_stream(_Start)
async def start(visit: Visit, asked: _Start) -> AsyncGenerator[Reply]:
    """As on E2B, the call's deadline is also the command's, even if nobody is listening any more."""
    command, deadline = asked.process, visit.request.headers.get("connect-timeout-ms", "")
    wanted = native(
        StartProcess,
        id=_OURS + secrets.token_hex(8),
        command=[command.cmd, *command.args],
        cwd=await visit.resolve(command.cwd),
        env=visit.env | command.envs,
        user=visit.user,
        stdin=asked.stdin,
        pty=asked.pty and asked.pty.native,
        timeout=(min(int(deadline[:15]) / 1000, YEAR) or None) if deadline.isdecimal() else None,
    )
    try:
        started = await processes.start(visit.sandbox, wanted)
    except FileError as error:  # Or the SDKs would report a sandbox that is not there.
        raise InvalidError(str(error)) from None
    async with aclosing(_follow(visit, started, 0)) as events:
        async for event in events:
            yield event


@routes.on("POST", f"{_SERVICE}Connect")
@server_stream(_About)
async def connect(visit: Visit, asked: _About) -> AsyncGenerator[Reply]:
    process = await _find(visit, asked)
    async with aclosing(_follow(visit, process, process.output_size)) as events:
        async for event in events:
            yield event


@routes.on("POST", f"{_SERVICE}List")
@unary(Message)
async def list_commands(visit: Visit, _: Message) -> Reply:
    def describe(process: processes.RunningProcess) -> Reply:
        program, *args = process.words if isinstance(process.words, list) and process.words else [""]
        env = {name: value for name, value in process.env.items() if name not in visit.env}
        return {"pid": process.pid, "config": {"cmd": program, "args": args, "envs": env, "cwd": process.cwd}}

    return {"processes": [describe(p) for p in await processes.running(visit.sandbox) if p.id.startswith(_OURS)]}


@routes.on("POST", f"{_SERVICE}Update")
@unary(_Resize)
async def resize(visit: Visit, asked: _Resize) -> Reply:
    await processes.resize(visit.sandbox, (await _find(visit, asked)).id, asked.pty.native)
    return {}


@routes.on("POST", f"{_SERVICE}SendSignal")
@unary(_Signal)
async def send_signal(visit: Visit, asked: _Signal) -> Reply:
    wanted = SendSignal(signal=asked.signal.removeprefix("SIGNAL_"))
    await processes.signal(visit.sandbox, (await _find(visit, asked)).id, wanted)
    return {}


@routes.on("POST", f"{_SERVICE}SendInput")
@unary(_Input)
async def send_input(visit: Visit, asked: _Input) -> Reply:
    await _write(visit, await _find(visit, asked), asked.input)
    return {}


@routes.on("POST", f"{_SERVICE}StreamInput")
@client_stream(_InputEvent)
async def stream_input(visit: Visit, events: AsyncGenerator[_InputEvent]) -> Reply:
    process = None
    async for event in events:
        if event.start:
            process = await _find(visit, event.start)
        elif event.data and process:
            await _write(visit, process, event.data.input)
        elif event.data:
            raise InvalidError("The input came before the process was named.")
    return {}


@routes.on("POST", f"{_SERVICE}CloseStdin")
@unary(_About)
async def close_input(visit: Visit, asked: _About) -> Reply:
    await processes.write_all(visit.sandbox, (await _find(visit, asked)).id, b"", close=True)
    return {}


async def _find(visit: Visit, asked: _About) -> ProcessInfo:
    if not (found := await processes.running(visit.sandbox, asked.process.pid)):
        raise NotFoundError(f"No command with the PID {asked.process.pid} is running.")
    return found[0]


async def _write(visit: Visit, process: ProcessInfo, data: _Bytes) -> None:
    if not await processes.write_all(visit.sandbox, process.id, data.stdin or data.pty):
        raise ConflictError(f"Process {process.pid} takes no input: that is closed, or it was started without stdin.")


async def _follow(visit: Visit, process: ProcessInfo, offset: int) -> AsyncGenerator[Reply]:
    yield {"event": {"start": {"pid": process.pid}}}
    async with aclosing(processes.output(visit.sandbox, process.id, offset, True, None)) as output:
        async for item in output:
            if isinstance(item, ProcessInfo):
                yield {"event": {"end": _end(item)}}
            elif item.kind == Kind.BEAT:
                yield {"event": {"keepalive": {}}}
            elif item.start != offset:
                raise ConflictError("The command wrote more than the sandbox keeps, and some of it has been lost.")
            else:
                offset = item.end
                stream = "pty" if process.pty else "stdout" if item.kind == Kind.STDOUT else "stderr"
                yield {"event": {"data": {stream: base64.b64encode(item.data).decode()}}}


def _end(process: ProcessInfo) -> Reply:
    if process.timed_out:
        raise DeadlineExceeded("The command has reached its timeout, and has been killed")
    status = f"exit status {process.exit_code}"
    if process.signal in signal.valid_signals():
        status = f"signal: {signal.strsignal(process.signal or 0)}".lower()
    status += ", out of memory" * process.oom_killed
    end: Reply = {
        "exitCode": -1 if process.signal else process.exit_code,
        "exited": not process.signal,
        "status": status,
    }
    return end | ({"error": status} if process.exit_code else {})
