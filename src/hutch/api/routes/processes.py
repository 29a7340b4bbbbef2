"""Processes and terminals."""

from collections.abc import AsyncGenerator
from contextlib import AbstractContextManager, aclosing
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from ...guest.framing import BEAT_SECONDS, MEDIA_TYPE, Kind, frame
from ...models.fields import ClientId
from ...models.records import InputPosition, ProcessInfo, to_json
from ...models.requests import SendSignal, StartProcess, TerminalSize
from ...sandboxes import processes
from ..context import Offset, body, caller, reach, service
from ..replies import BYTES_IN, Frames, Json, JsonStream, done

router = APIRouter(prefix="/sandboxes/{sandbox}", tags=["processes"])
_JSON_OUTPUT = 1 << 20


@dataclass
class ProcessList:
    processes: list[ProcessInfo]


@dataclass
class Execution(ProcessInfo):
    stdout: str
    stderr: str
    truncated: bool


@router.post("/exec", response_model=Execution, responses={200: {"content": {MEDIA_TYPE: {}}}})
async def execute(request: Request, sandbox: str, start: StartProcess) -> Response:
    """Starts a process and follows it to its end: as frames if those are accepted, or else as one JSON object
    with the first megabyte of its output."""
    found = await reach(request, sandbox)
    output = processes.execute(found.channel, start)
    if MEDIA_TYPE not in request.headers.get("accept", ""):
        return JsonStream(_as_json(output))
    return Frames(_as_frames(output, service(request).terminals.connected(found, str(start.id), start.viewer)))


@router.post("/processes", status_code=201, response_model=ProcessInfo)
async def start_process(request: Request, sandbox: str, start: StartProcess) -> Response:
    info = await processes.start(found := await reach(request, sandbox), start)
    service(request).terminals.expect(found, info.id, start.viewer)
    return Json(info, 201)


@router.get("/processes", response_model=ProcessList)
async def list_processes(request: Request, sandbox: str) -> Response:
    return Json(ProcessList(await processes.describe_all(await reach(request, sandbox))))


@router.get("/processes/{process}", response_model=ProcessInfo)
async def get_process(
    request: Request,
    sandbox: str,
    process: ClientId,
    wait: Annotated[float, Query(ge=0, le=BEAT_SECONDS)] = 0,
    prefix: bool = False,
) -> Response:
    """Waits up to `wait` seconds for it to end. With `prefix`, the start of an id is enough."""
    return Json(await processes.describe(await reach(request, sandbox), process, wait, prefix))


@router.get("/processes/{process}/output", response_class=Frames)
async def read_output(
    request: Request,
    sandbox: str,
    process: ClientId,
    offset: Offset = 0,
    follow: bool = True,
    viewer: ClientId | None = None,
) -> Response:
    if viewer:  # It would hang the terminal up by leaving.
        caller(request).require("user")
    output = processes.output(found := await reach(request, sandbox), process, offset, follow, viewer)
    return Frames(_as_frames(output, service(request).terminals.connected(found, process, viewer)))


@router.post("/processes/{process}/stdin", response_model=InputPosition, openapi_extra=BYTES_IN)
async def write_stdin(
    request: Request,
    sandbox: str,
    process: ClientId,
    writer: ClientId | None = None,
    offset: Offset = 0,
    close: bool = False,
) -> Response:
    """`offset` is where the body starts in all that `writer` sends, so a retry repeats nothing. If the reply's
    offset is short of the body's end, the process is not reading yet: send the rest again."""
    return Json(await processes.write(await reach(request, sandbox), process, body(request), writer, offset, close))


@router.post("/processes/{process}/signal", status_code=204)
async def send_signal(request: Request, sandbox: str, process: ClientId, send: SendSignal) -> Response:
    """Signals the process and all its descendants."""
    await processes.signal(await reach(request, sandbox), process, send)
    return done()


@router.put("/processes/{process}/size", status_code=204)
async def resize_terminal(request: Request, sandbox: str, process: ClientId, size: TerminalSize) -> Response:
    await processes.resize(await reach(request, sandbox), process, size)
    return done()


@router.delete("/processes/{process}/viewers/{viewer}", status_code=204)
async def detach_terminal(request: Request, sandbox: str, process: ClientId, viewer: ClientId) -> Response:
    await service(request).terminals.detach(await reach(request, sandbox), process, viewer)
    return done()


async def _as_frames(output: processes.Output, connected: AbstractContextManager[None]) -> AsyncGenerator[bytes]:
    with connected:
        async with aclosing(output):
            async for item in output:
                yield (
                    frame(Kind.RESULT, to_json(item))
                    if isinstance(item, ProcessInfo)
                    else frame(item.kind, item.payload)
                )


async def _as_json(output: processes.Output) -> AsyncGenerator[bytes]:
    streams = {Kind.STDOUT: bytearray(), Kind.STDERR: bytearray()}
    kept = 0
    async with aclosing(output):
        async for item in output:
            if isinstance(item, ProcessInfo):
                stdout, stderr = (data.decode(errors="replace") for data in streams.values())
                yield to_json(Execution(**vars(item), stdout=stdout, stderr=stderr, truncated=kept < item.output_size))
            elif item.kind in streams:
                data = item.data[: _JSON_OUTPUT - kept]
                streams[item.kind] += data
                kept += len(data)
