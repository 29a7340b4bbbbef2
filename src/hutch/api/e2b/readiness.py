"""Runs a template's start command, and waits until its ready command succeeds."""

import contextlib
import re

from ...guest.framing import Kind
from ...host.backoff import attempts
from ...images.assembler import Report
from ...models.errors import BuildError, ConflictError
from ...models.records import ProcessInfo
from ...models.requests import StartProcess
from ...sandboxes import ports, processes
from ...sandboxes.sandbox import Sandbox
from .recipes import SHELL
from .routing import native

READY_SECONDS = 600
# What the SDKs' `wait_for_port` sends. Few images have `ss`.
_PORT_CHECK = re.compile(r"""\[ -n "\$\(ss -Htuln sport = :(\d{1,5})\)" \]""")
_NOT_FOUND, _KEPT = 127, 4000


async def until_ready(sandbox: Sandbox, start: str | None, ready: str | None, report: Report) -> None:
    started = await processes.start(sandbox, native(StartProcess, command=[*SHELL, start])) if start else None
    reported = None
    async for _ in attempts(READY_SECONDS, first=0.05, longest=2):
        code, said = await _check(sandbox, ready or ":")
        if started and (ended := (await processes.describe(sandbox, started.id, 0)).exit_code):
            await report((await _outcome(processes.output(sandbox, started.id, 0, False, None)))[1])
            raise BuildError(f"The start command ended with exit code {ended}.")
        if code == 0:
            return
        if said != reported:
            await report(f"Waiting for: {ready}\n{(reported := said)}")
        if code == _NOT_FOUND:
            raise BuildError("The ready command needs a program that the image lacks.")
    raise BuildError(f"The ready command has not succeeded in {READY_SECONDS} s.")


async def _check(sandbox: Sandbox, ready: str) -> tuple[int | None, str]:
    if not (port := _PORT_CHECK.fullmatch(ready)):
        check = native(StartProcess, command=[*SHELL, ready], timeout=READY_SECONDS)
        return await _outcome(processes.execute(sandbox.channel, check))
    try:
        async with ports.connect(sandbox, int(port[1])):
            return 0, ""
    except ConflictError as error:
        return 1, str(error)


async def _outcome(output: processes.Output) -> tuple[int | None, str]:
    """The exit code, and the end of the output."""
    code, said = None, b""
    async with contextlib.aclosing(output):
        async for item in output:
            if isinstance(item, ProcessInfo):
                code = item.exit_code
            elif item.kind != Kind.BEAT:
                said = (said + item.data)[-_KEPT:]
    return code, said.decode(errors="replace")
