"""A task's hands in one sandbox. All that it does can be repeated, and a process is started or else attached to."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from types import NoneType

from ..guest.framing import CHUNK, Kind
from ..models.errors import (
    ConflictError,
    DamagedError,
    FileError,
    GuestError,
    HostError,
    HostFullError,
    HutchError,
    NotFoundError,
    NotRunningError,
    PausedError,
    RateLimitedError,
    RewoundError,
    UnavailableError,
)
from ..models.records import ProcessInfo
from ..models.requests import StartProcess
from ..models.tasks import LogStream
from ..models.units import format_duration, format_size
from ..sandboxes import files, processes
from ..sandboxes.channel import CALL_SECONDS, parse
from ..sandboxes.sandbox import Sandbox
from ..telemetry import metrics
from .agents.transcript import Transcript
from .failure import Lost
from .log import encode, source_of
from .retries import delay
from .scripts import python_script
from .task import Task, now

Listener = Callable[[LogStream, bytes, int], Awaitable[None]]
_PAUSED_SECONDS = 0.25
_LONGEST_ANSWER, _KEPT_TAIL = 64 << 20, 4096
_FULL = 0.98


class ScriptError(HutchError):
    """One of Hutch's own scripts failed in the sandbox."""


class Workbench:
    def __init__(self, task: Task, sandbox: Sandbox, attempt: int) -> None:
        self.task, self.sandbox, self.attempt = task, sandbox, attempt
        self.heard_at = time.monotonic()

    def note(self, type: str, message: str, once: bool = False) -> bool:
        return self.task.log.note(type, message, self.attempt, once)

    def source(self, step: str) -> int:
        return source_of(self.sandbox.info.id, step)

    async def reach[R](self, call: Callable[[], Awaitable[R]], patience: float | None = None) -> R:
        """Tries until the sandbox has not answered for `patience`. A pause is waited out while there is time."""
        task, sandbox, began = self.task, self.sandbox, time.monotonic()
        policy, patience = task.settings.retries.reach, patience or task.settings.timeouts.reach
        failures = 0
        while True:
            if sandbox.info.generation:
                raise Lost("somebody restored it to a snapshot")
            heard_at = self.heard_at
            try:
                if sandbox.info.paused_by and (task.verdict(self.attempt) or time.time() > task.deadline):
                    await task.sandboxes.pauses.resume(sandbox)
                return await call()
            except (PausedError, HostFullError) as error:
                with task.waiting(str(error)):
                    await asyncio.sleep(_PAUSED_SECONDS)
                began = time.monotonic()
            except (DamagedError, HostError) as error:
                if sandbox.info.state != "paused":
                    raise
                raise Lost(f"it cannot be resumed: {str(error).rstrip('.')}") from None
            except RewoundError:
                raise Lost("somebody restored it to a snapshot") from None
            except NotRunningError:
                raise Lost((sandbox.ending and sandbox.ending[1]) or sandbox.info.reason or "it ended") from None
            except (UnavailableError, RateLimitedError, GuestError) as error:
                if task.sandboxes.lifecycle.closing:
                    began = time.monotonic()
                failures = 1 if self.heard_at > heard_at else failures + 1
                silent = time.monotonic() - max(began, self.heard_at)
                if failures >= policy.attempts and silent >= patience:
                    if patience == task.settings.timeouts.no_heartbeat:
                        task.report.hung("no_heartbeat", silent - patience)
                    raise Lost(f"its agent gave no answer for {format_duration(round(silent))}: {error}") from None
                # A machine's death shows a moment after its connections end.
                await asyncio.sleep(0.05)
                if not sandbox.ending:
                    metrics.RETRIED.labels("agent_connect").inc()
                    await asyncio.sleep(delay(policy, failures))

    async def process(self, step: str) -> ProcessInfo | None:
        patience = self.task.settings.timeouts.no_heartbeat  # A save that the last daemon began may still be going on.
        with contextlib.suppress(NotFoundError):
            return await self.reach(lambda: processes.describe(self.sandbox, self._id(step), 0), patience)
        return None

    async def start(self, step: str, request: StartProcess) -> ProcessInfo:
        request.id = self._id(step)
        try:
            return await self.reach(lambda: processes.start(self.sandbox, request))
        except ConflictError:
            if started := await self.process(step):  # By another release, with other arguments.
                return started
            raise

    async def follow(self, step: str, label: str, transcript: Transcript | None = None, start: int = 0) -> ProcessInfo:
        """Into the log, until it ends. With a `transcript`, its standard output is an agent's events."""
        task, log, source = self.task, self.task.log, self.source(step)

        async def record(stream: LogStream, data: bytes, offset: int) -> None:
            if (gap := offset - len(data) - log.offsets.get(source, start)) > 0:
                metrics.OUTPUT_DROPPED.inc(gap)
                self.note("gap", f"{format_size(gap)} of output is missing: the sandbox had no room to keep it.")
            records = b""
            if transcript and stream == "stdout":
                stream, told = "agent", transcript.feed(source, data, time.time())
                records = encode("stdout", self.attempt, label, told) if told else b""
            if log.written < task.settings.max_log:
                log.add(records + encode(stream, self.attempt, label, data, source, offset), source, offset)
            else:
                log.offsets[source] = offset
                metrics.OUTPUT_DROPPED.inc(len(data))
                self.note("gap", f"The log is at its limit of {format_size(task.settings.max_log)}.", once=True)
            if self.attempt:
                task.info.attempts[self.attempt - 1].output_at = now()
            if transcript and (excess := transcript.excess()) and not task.verdict(self.attempt):
                await task.condemn(self.attempt, excess)
            await log.drain()

        def listen() -> Awaitable[ProcessInfo]:
            return self._listen(step, log.offsets.get(source, start), record)

        return await self.reach(listen, task.settings.timeouts.no_heartbeat)

    async def tail(self, step: str, info: ProcessInfo) -> str:
        """The last of what a process that has ended wrote."""
        return (await self._capture(step, max(info.output_size - _KEPT_TAIL, 0)))[2]

    async def output(self, step: str, request: StartProcess) -> tuple[ProcessInfo, bytes, str]:
        """Runs it without logging it. Also gives its standard output, and the last of all that it wrote."""
        await self.start(step, request)
        try:
            async with asyncio.timeout((request.timeout or 0) + self.task.settings.timeouts.reach):
                return await self._capture(step, 0)
        except TimeoutError:
            raise ScriptError("it did not end in time") from None

    async def script[R](self, step: str, name: str, answer: type[R], seconds: float, **arguments: object) -> R:
        """Runs one of `inside` as root."""
        command, env = python_script(name)
        env |= {"HUTCH_ARGUMENTS": json.dumps(arguments), "LD_PRELOAD": ""}
        request = StartProcess(command=command, env=env, user="root", cwd="/", timeout=seconds)
        info, answered, tail = await self.output(step, request)
        if info.timed_out:
            raise ScriptError(f"it took over {format_duration(seconds)}")
        if info.exit_code:
            raise ScriptError("it ran out of memory" if info.oom_killed else last_lines(tail, 3))
        return parse(answer, answered)

    async def terminate(self, step: str, grace: float) -> None:
        """With all its descendants, even if it has ended itself."""
        await self._ask("terminate", {"id": self._id(step), "grace": grace}, grace + 4 * CALL_SECONDS)

    async def limit_time(self, step: str, seconds: float) -> None:
        await self._ask("limit_time", {"id": self._id(step), "timeout": seconds}, CALL_SECONDS)

    async def write(self, path: str, content: bytes | Path) -> None:
        await self.reach(lambda: files.write(self.sandbox, path, pieces_of(content), 0o644, None))

    async def unpack(self, path: str, tree: Path) -> None:
        await self.reach(lambda: files.unpack(self.sandbox, path, "", pieces_of(tree), None))

    async def exists(self, path: str) -> bool:
        with contextlib.suppress(FileError):
            return bool(await self.reach(lambda: files.stat(self.sandbox, path, True)))
        return False

    async def refusals(self) -> list[str]:
        """The last few times that its network rules stopped it."""
        sandboxes, info = self.task.sandboxes, self.sandbox.info
        await sandboxes.lifecycle.access.confirm()
        events = await sandboxes.directory.history(info.project, info.id, None, 100, "refused", newest_first=True)
        return list(dict.fromkeys(event.message for event in events))[2::-1]

    async def disk_is_full(self) -> bool:
        if not (machine := self.sandbox.machine):
            return False
        with contextlib.suppress(OSError, HutchError):
            return await machine.allotment.disk_room() <= (1 - _FULL) * self.sandbox.info.disk
        return False

    def _id(self, step: str) -> str:
        return f"{step}-{self.task.journal.prefix}"

    async def _ask(self, call: str, arguments: dict[str, object], seconds: float) -> None:
        await self.reach(lambda: self.sandbox.channel.call(call, arguments, NoneType, seconds=seconds, urgent=True))

    async def _capture(self, step: str, start: int) -> tuple[ProcessInfo, bytes, str]:
        stdout, tail, place = bytearray(), bytearray(), start

        async def keep(stream: LogStream, data: bytes, offset: int) -> None:
            nonlocal place
            if (place := offset) - start > _LONGEST_ANSWER:
                raise ScriptError("it wrote too much")
            stdout.extend(data if stream == "stdout" else b"")
            tail[:] = (tail + data)[-_KEPT_TAIL:]

        info = await self.reach(lambda: self._listen(step, place, keep))
        return info, bytes(stdout), tail.decode(errors="replace")

    async def _listen(self, step: str, offset: int, listener: Listener) -> ProcessInfo:
        async with contextlib.aclosing(processes.output(self.sandbox, self._id(step), offset, True, None)) as output:
            async for item in output:
                self.heard_at = time.monotonic()
                if isinstance(item, ProcessInfo):
                    return item
                if item.kind != Kind.BEAT:
                    if not offset <= item.start < 1 << 62:
                        raise Lost("its agent went back in a process's output")
                    offset = item.end
                    await listener("stdout" if item.kind == Kind.STDOUT else "stderr", item.data, offset)
        raise GuestError("The sandbox's agent sent no result.")


def last_lines(text: str, most: int) -> str:
    return " / ".join([line.strip()[:300] for line in text.splitlines() if line.strip()][-most:])


async def pieces_of(content: bytes | Path) -> AsyncIterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with content.open("rb") as file:
        while data := await asyncio.to_thread(file.read, CHUNK):
            yield data
