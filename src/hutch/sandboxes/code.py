"""Code in a sandbox's Jupyter kernels. `inside/kernels.py` keeps them, and is started by the first request."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import Literal

from ..guest.framing import Kind
from ..models.code import DEFAULT_CONTEXT, IMAGE, CodeContext, CodeEvent
from ..models.errors import ConflictError, GuestError, HutchError
from ..models.requests import RunCode
from .background import Background
from .channel import REFUSALS, Arguments, Channel, parse
from .processes import Piece
from .sandbox import Sandbox
from .scripts import running, text_of

_LONGEST_LINE = 17 << 20
_KEPT_COMPLAINT = 2000
# A run's events with the offset that follows each, and None once it is accepted and then while there are none.
Events = AsyncGenerator[tuple[int, CodeEvent] | None]


@dataclass
class _Answer(CodeEvent):
    type: Literal["stdout", "stderr", "value", "display", "error", "end", "accepted", "refusal"]  # type: ignore[assignment]
    contexts: list[CodeContext] = field(default_factory=list)


async def run(sandbox: Sandbox, request: RunCode) -> Events:
    """It goes on if the caller stops listening."""
    fields = {name: value for name, value in request if name not in ("id", "offset")}
    async with aclosing(_ask(sandbox.channel, {"action": "run", **fields}, request.id, request.offset)) as answers:
        async for each in answers:
            yield each and (each[0], CodeEvent(**{k: v for k, v in vars(each[1]).items() if k != "contexts"}))


async def run_while_heard(sandbox: Sandbox, request: RunCode, background: Background) -> Events:
    """For callers that cannot come back for the rest: it is interrupted if they go."""

    request.id = id = request.id or secrets.token_hex(8)
    ended = False

    async def stop() -> None:
        with suppress(HutchError):
            await interrupt(sandbox, id)

    try:
        async with aclosing(run(sandbox, request)) as events:
            async for each in events:
                ended = bool(each and each[1].type == "end")
                yield each
    finally:
        if not ended:
            background.start(stop())


async def interrupt(sandbox: Sandbox, id: str) -> None:
    await _do(sandbox.channel, "interrupt", run=id)


async def warm(channel: Channel, code: str) -> None:
    """Starts the default context unless it runs, and runs `code` there without leaving it any variable."""
    await _do(channel, "warm", context=DEFAULT_CONTEXT, code=code)


async def open_context(sandbox: Sandbox, name: str, language: str | None, cwd: str | None) -> list[CodeContext]:
    return await _do(sandbox.channel, "open", context=name, language=language, cwd=cwd, create=True)


async def contexts(sandbox: Sandbox) -> list[CodeContext]:
    return await _do(sandbox.channel, "list")


async def restart_context(sandbox: Sandbox, name: str) -> None:
    await _do(sandbox.channel, "restart", context=name)


async def remove_context(sandbox: Sandbox, name: str) -> None:
    await _do(sandbox.channel, "remove", context=name)


async def _do(channel: Channel, action: str, **fields: object) -> list[CodeContext]:
    found: list[CodeContext] = []
    async with aclosing(_ask(channel, {"action": action, **fields}, None, None)) as answers:
        async for each in answers:
            found = each[1].contexts if each else found
    return found


async def _ask(
    channel: Channel, request: Arguments, id: str | None, offset: int | None
) -> AsyncGenerator[tuple[int, _Answer] | None]:
    """Picks the answer's lines out of all that the server writes."""
    command, env = running(["python3", "-Xutf8"], text_of(__package__, "kernels.py"))
    env["HUTCH_HOOKS"] = text_of(__package__, "kernel_hooks.py")
    server = {"command": command, "cwd": None, "env": env, "user": None, "stdin": True, "terminal": None}
    arguments = {"name": "interpreter", "server": server, "request": request, "offset": offset}
    arguments["id"] = id = id or secrets.token_hex(8)
    ours, line, complaint = f"{id} ".encode(), bytearray(), b""
    async with aclosing(channel.stream("ask", arguments, {Kind.STDOUT, Kind.STDERR, Kind.BEAT})) as frames:
        async for kind, payload in frames:
            if kind == Kind.RESULT:
                raise _ended(complaint)
            if kind == Kind.BEAT:
                yield None
                continue
            if len(line) > _LONGEST_LINE:
                raise GuestError("The sandbox's code interpreter sent a malformed reply.")
            piece = Piece(kind, payload)
            start, data = piece.start, piece.data
            if offset not in (None, start):
                raise ConflictError("The code wrote more than the sandbox keeps, and some of it has been lost.")
            offset = piece.end
            if kind == Kind.STDERR:
                complaint = (complaint + data)[-_KEPT_COMPLAINT:]
                continue
            *ends, rest = data.split(b"\n")
            for end in ends:
                whole, line, start = line + end, bytearray(), start + len(end) + 1
                if whole.startswith(ours):
                    if (answer := parse(_Answer, bytes(whole[len(ours) :]))).type == "refusal":
                        raise REFUSALS.get(answer.name, GuestError)(answer.text[:1000])
                    yield None if answer.type == "accepted" else (start, answer)
                    if answer.type == "end":
                        return
            line += rest


def _ended(complaint: bytes) -> ConflictError:
    said = complaint.decode(errors="replace").strip().rpartition("\n")[2]
    if "No module named" in said or "not found" in said:
        advice = f"Create it from the image {IMAGE!r}, or run `pip install ipykernel` in it."
        return ConflictError(f"The sandbox has no Jupyter kernel ({said}). {advice}")
    return ConflictError(f"The sandbox's code interpreter ended, and its contexts with it. {said}".strip())
