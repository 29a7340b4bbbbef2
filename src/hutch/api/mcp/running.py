"""Tools that run commands and code."""

import codecs
from contextlib import aclosing, suppress
from typing import Annotated

from mcp.server.mcpserver import Context
from mcp.types import ImageContent, TextContent
from pydantic import Field

from ...guest.framing import Kind
from ...models.code import DEFAULT_CONTEXT
from ...models.errors import HutchError
from ...models.records import ProcessInfo
from ...models.requests import RunCode, SendSignal, StartProcess
from ...sandboxes import code as interpreter
from ...sandboxes import processes
from ...sandboxes.sandbox import Sandbox
from ..context import reach, service
from .context import SandboxId, expanded, request_of
from .images import MOST_IMAGES, TYPES, as_image
from .output import Clipped, lines

_Timeout = Annotated[float, Field(gt=0, le=3600, description="In seconds")]
_FIRST_LOOK_SECONDS = 1


async def run(
    call: Context,
    sandbox: SandboxId,
    command: Annotated[str, Field(description="A line or a script for bash")],
    cwd: str | None = None,
    timeout: _Timeout = 120,
    background: Annotated[bool, Field(description="For a server: return after a second, and set no timeout")] = False,
) -> str:
    """Run a shell command in a sandbox, and return its output and exit code. Each call has a new shell, with no input.
    At its timeout it is killed. The middle of long output is cut, so send that to a file and read what you need."""
    found = await reach(request := request_of(call), sandbox)
    wanted = StartProcess(
        command=command, cwd=cwd and await expanded(found, cwd), timeout=None if background else timeout
    )
    if background:
        started = await processes.start(found, wanted)
        await processes.describe(found, started.id, _FIRST_LOOK_SECONDS)
        return await _report(processes.output(found, started.id, 0, False, None))
    try:
        return await _report(processes.execute(found.channel, wanted))
    except BaseException as error:
        if not isinstance(error, Exception):  # The call has been cancelled.
            service(request).background.start(_kill(found, str(wanted.id)))
        raise


async def run_code(
    call: Context,
    sandbox: Annotated[str, Field(description="The id or name of a sandbox from the image 'code-interpreter'")],
    code: str,
    context: Annotated[str, Field(description="Each name has variables of its own")] = DEFAULT_CONTEXT,
    timeout: _Timeout = 120,
) -> list[TextContent | ImageContent]:
    """Run Python as a notebook's cell: variables stay for the next call, the last expression's value is shown, and
    plots come back as images. `%pip install` adds packages. At its timeout it is interrupted."""
    found, wanted = (
        await reach(request := request_of(call), sandbox),
        RunCode(code=code, context=context, timeout=timeout),
    )
    text, shown, ending = Clipped(), list[TextContent | ImageContent](), ""
    images = 0
    async with aclosing(interpreter.run_while_heard(found, wanted, service(request).background)) as events:
        async for each in events:
            if not each:
                continue
            event = each[1]
            if kind := next((kind for kind in TYPES if kind in event.data), None):
                shown += [as_image(str(event.data[kind]), kind)] if len(shown) < MOST_IMAGES else []
                images += 1
            elif event.type == "end":
                ending = f"[stopped at its timeout of {timeout:g} s]" * event.timed_out
            elif event.type == "error":
                text.add(f"{event.traceback or f'{event.name}: {event.text}'}\n")
            else:
                text.add(event.plain + "\n" * bool(event.data))
    said = lines(text, ending, images > len(shown) and f"[{images - len(shown)} more images were cut]")
    return [*([TextContent(text=said or "[no output]")] if said or not shown else []), *shown]


async def _report(output: processes.Output) -> str:
    text, ending, offset = Clipped(), "", 0
    decoders = {kind: codecs.getincrementaldecoder("utf-8")("replace") for kind in (Kind.STDOUT, Kind.STDERR)}
    async with aclosing(output):
        async for item in output:
            if isinstance(item, ProcessInfo):
                ending = _ending(item)
            elif item.kind in decoders:
                text.add(f"\n[... {item.start - offset} bytes were cut here ...]\n" * (item.start > offset))
                text.add(decoders[item.kind].decode(item.data))
                offset = item.end
    return lines(text, ending)


def _ending(process: ProcessInfo) -> str:
    if process.exit_code is None:
        return f"[still running, as PID {process.pid}]"
    why = ", killed at its timeout" * process.timed_out + ", out of memory" * process.oom_killed
    return f"[exit code {process.exit_code}{why}]"


async def _kill(sandbox: Sandbox, id: str) -> None:
    with suppress(HutchError):
        await processes.signal(sandbox, id, SendSignal())
