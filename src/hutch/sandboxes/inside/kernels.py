"""Keeps a Jupyter kernel for each context, on the image's own Python.

Requests come on standard input, one a line. Each line of output is a request's id and one event of its answer.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from subprocess import DEVNULL
from typing import Any

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager

PYTHON = "python"
MAX_CONTEXTS = 32
MAX_EVENT = 16 << 20
_HOOKS = os.environ.pop("HUTCH_HOOKS", "")
_OPTIONS = ["--HistoryManager.enabled=False", "--InteractiveShell.colors=nocolor", "--IPKernelApp.parent_handle=0"]
_START_SECONDS, _TICK_SECONDS, _REPEAT_SECONDS, _GRACE_SECONDS = 300, 0.1, 2, 10
_PIECE = 1 << 16
_LOST = "The context has started again, without its variables."


class Refusal(Exception):
    """Its arguments are an error's code and a message."""


class Call:
    def __init__(self, id: str, env: dict[str, str], request: dict[str, Any]) -> None:
        self.id, self.env, self.request = id, env, request
        self.waited, self.interrupted, self.count = 0.0, False, None
        self.began = self.restarted = False

    @property
    def timed_out(self) -> bool:
        return bool(self.request.get("timeout")) and self.waited >= self.request["timeout"]

    def tell(self, type: str, **fields: object) -> None:
        if len(line := json.dumps({"type": type, **fields})) > MAX_EVENT:
            line = json.dumps({"type": "stderr", "text": f"An output of over {MAX_EVENT >> 20}M was left out.\n"})
        sys.stdout.write(f"{self.id} {line}\n")
        sys.stdout.flush()

    async def wait(self, work: Awaitable[Any], each_tick: Callable[[], Awaitable[bool]]) -> bool:
        """Whether `work` finished before `each_tick` gave up. Time is counted in ticks, so a pause adds none."""
        task = asyncio.ensure_future(work)
        while True:
            before = time.monotonic()
            if (await asyncio.wait([task], timeout=_TICK_SECONDS))[0]:
                task.result()
                return True
            self.waited += min(time.monotonic() - before, 3 * _TICK_SECONDS)
            if await each_tick() and task.cancel():
                await asyncio.wait([task])
                return not task.cancelled()


class Context:
    """`cwd` is None while it is a warm one that nobody has used."""

    def __init__(self, name: str, language: str, cwd: str | None) -> None:
        self.name, self.language, self.cwd = name, language, cwd
        self.turn = asyncio.Lock()
        self._starting = asyncio.Lock()
        self._placed = False
        self._kernel: Any = None
        self._client: Any = None
        self._spec = "python3" if language == PYTHON else _spec_for(language)

    def describe(self) -> dict[str, object]:
        return {"name": self.name, "language": self.language, "cwd": self.cwd or os.getcwd()}

    async def start(self, call: Call) -> None:
        """Unless it runs."""
        if self._kernel and not await self._kernel.is_alive():
            call.restarted = True
            call.tell("stderr", text=f"The kernel had died, perhaps out of memory. {_LOST}\n")
            await self.stop()
        async with self._starting:
            if not self._kernel:
                await self._launch(call)

    async def stop(self) -> None:
        async with self._starting:
            kernel, self._kernel = self._kernel, None
            if kernel:
                await _shut_down(kernel, self._client)

    async def _launch(self, call: Call) -> None:
        files = os.path.join(tempfile.mkdtemp(prefix=".kernel-"), "kernel")
        kernel = AsyncKernelManager(kernel_name=self._spec, transport="ipc", ip=files, connection_file=f"{files}.json")
        python = self.language == PYTHON
        streams = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": DEVNULL}
        # Python would import from its directory as it starts, so its first cell moves it there.
        cwd, self._placed = "/" if python else self.cwd, False
        await kernel.start_kernel(extra_arguments=_OPTIONS * python, cwd=cwd, env=call.env, **streams)
        self._client = kernel.client()
        self._client.start_channels(stdin=False, hb=False, control=False)
        try:
            await self._client.wait_for_ready(_START_SECONDS)
            if python:
                await self.prepare(_HOOKS)
        except (RuntimeError, TimeoutError) as error:
            await _shut_down(kernel, self._client)
            raise Refusal("conflict", f"The {self.language} kernel did not start: {error}") from None
        self._kernel = kernel

    async def prepare(self, code: str) -> None:
        """Runs it in a namespace of its own, and as no cell of the user's."""
        options = {"silent": True, "output_hook": lambda _: None, "timeout": _START_SECONDS}
        await self._client.execute_interactive(f"exec({code!r}, {{}})", **options)

    async def run(self, call: Call) -> None:
        request, kernel = call.request, self._kernel
        if request["env"] and self.language != PYTHON:
            raise Refusal("invalid", "env: only Python takes variables for one run")
        self.cwd = self.cwd or _directory(request["cwd"])
        move_to, self._placed = None if self._placed else self.cwd, True
        settings = {"hutch": {"base": call.env, "extra": request["env"], "cwd": move_to}}
        content = {"code": request["code"], "silent": False, "allow_stdin": False, "stop_on_error": False}
        message = self._client.session.msg("execute_request", content, metadata=settings)
        self._client.shell_channel.send(message)
        interrupts: list[float] = []

        async def gives_up() -> bool:
            if kernel is not self._kernel or not await kernel.is_alive():
                return True
            if not (call.began and (call.timed_out or call.interrupted)):
                return False
            if not interrupts or call.waited - interrupts[-1] >= _REPEAT_SECONDS:
                interrupts.append(call.waited)
                await kernel.interrupt_kernel()
            return call.waited - interrupts[0] >= _GRACE_SECONDS

        if not await call.wait(self._relay(call, message["msg_id"]), gives_up):
            why = (
                "ignored an interrupt, and was killed"
                if interrupts
                else "ended: it exited, crashed or ran out of memory"
            )
            call.restarted = True
            call.tell("error", name="KernelDied", text=f"The kernel {why}. {_LOST}")
            await self.stop()

    async def _relay(self, call: Call, id: str) -> None:
        client = self._client
        while True:
            message = await client.get_iopub_msg()
            kind, content = message["msg_type"], message["content"]
            if message["parent_header"].get("msg_id") != id:
                continue
            if kind == "execute_input":
                call.began, call.count = True, content["execution_count"]
            elif kind == "stream":
                for start in range(0, len(content["text"]), _PIECE):
                    call.tell(content["name"], text=content["text"][start : start + _PIECE])
            elif kind in ("execute_result", "display_data", "update_display_data"):
                call.tell("value" if kind == "execute_result" else "display", data=content["data"])
            elif kind == "error":
                call.tell(
                    "error", name=content["ename"], text=content["evalue"], traceback="\n".join(content["traceback"])
                )
            elif kind == "status" and content["execution_state"] == "idle":
                break
            await asyncio.sleep(0)  # A flood of output must not hold up its own timeout.
        while await client.shell_channel.msg_ready():  # Replies add nothing, but must not pile up.
            await client.get_shell_msg()


class Server:
    """A request with the action NAME is answered by `do_NAME`."""

    def __init__(self) -> None:
        self._contexts: dict[str, Context] = {}
        self._calls: dict[str, tuple[Call, asyncio.Future[None]]] = {}

    async def serve(self) -> None:
        lines = asyncio.StreamReader(limit=MAX_EVENT)
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), sys.stdin)
        async for line in lines:
            call = Call(**json.loads(line))
            self._calls[call.id] = call, asyncio.ensure_future(self._answer(call))

    async def _answer(self, call: Call) -> None:
        try:
            call.tell("end", **await getattr(self, f"do_{call.request['action']}")(call) or {})
        except Refusal as error:
            call.tell("refusal", name=error.args[0], text=error.args[1])
        except Exception as error:
            call.tell("refusal", name="internal", text=f"The code interpreter failed: {error!r}")
        finally:
            del self._calls[call.id]

    async def do_run(self, call: Call) -> dict[str, object]:
        context = self._find(call)
        call.tell("accepted")

        async def gives_up() -> bool:
            return call.timed_out or call.interrupted

        if not context.turn.locked():
            await context.turn.acquire()
        elif not await call.wait(context.turn.acquire(), gives_up):
            call.tell("error", name="NotRun", text=f"The context {context.name!r} was busy with other code.")
            return {"timed_out": call.timed_out}
        try:
            if self._contexts.get(context.name) is not context:
                raise Refusal("not_found", f"The context {context.name!r} was removed.")
            await context.start(call)
            await context.run(call)
        finally:
            context.turn.release()
        return {"count": call.count, "timed_out": call.timed_out, "restarted": call.restarted}

    async def do_warm(self, call: Call) -> None:
        context = self._contexts.setdefault(name := call.request["context"], Context(name, PYTHON, None))
        await context.start(call)
        await context.prepare(call.request["code"])

    async def do_open(self, call: Call) -> dict[str, object]:
        context = self._find(call)
        async with context.turn:
            await context.start(call)
        return {"contexts": [context.describe()]}

    async def do_list(self, call: Call) -> dict[str, object]:
        return {"contexts": [context.describe() for context in self._contexts.values()]}

    async def do_restart(self, call: Call) -> None:
        """Its next use starts it."""
        await self._find(call).stop()

    async def do_remove(self, call: Call) -> None:
        await self._contexts.pop(self._find(call).name).stop()

    async def do_interrupt(self, call: Call) -> None:
        if found := self._calls.get(call.request["run"]):
            found[0].interrupted = True

    def _find(self, call: Call) -> Context:
        name, language = call.request["context"], call.request.get("language")
        if not (context := self._contexts.get(name)):
            if not call.request.get("create"):
                raise Refusal("not_found", f"The sandbox has no context {name!r}.")
            if len(self._contexts) >= MAX_CONTEXTS:
                raise Refusal("conflict", f"The sandbox already has {MAX_CONTEXTS} contexts; remove one.")
            context = self._contexts[name] = Context(name, language or PYTHON, _directory(call.request["cwd"]))
        if language not in (None, context.language):
            raise Refusal("conflict", f"The context {name!r} runs {context.language}; name another for {language}.")
        return context


async def _shut_down(kernel: Any, client: Any) -> None:
    await kernel.shutdown_kernel(now=True)
    client.stop_channels()
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(kernel.connection_file))


def _directory(path: str | None) -> str:
    if not os.path.isdir(path := os.path.abspath(path or ".")):
        raise Refusal("invalid", f"cwd: there is no directory {path!r}")
    return path


def _spec_for(language: str) -> str:
    for name, found in KernelSpecManager().get_all_specs().items():
        if language in (name, found["spec"]["language"].lower()):
            return str(name)
    raise Refusal("invalid", f"language: the sandbox has no Jupyter kernel for {language!r}")


if __name__ == "__main__":
    asyncio.run(Server().serve())
