"""The calls of E2B's code interpreter."""

import re
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ...models.code import DEFAULT_CONTEXT, CodeContext, CodeEvent
from ...models.errors import HutchError, NotRunningError
from ...models.records import to_json
from ...models.requests import RunCode
from ...sandboxes import code
from ..context import service
from ..replies import Json, Stream, done
from .routing import Message, Routes, body_of, native
from .visit import Visit

routes = Routes()
_PYTHON = "python"
_LANGUAGES = {"js": "javascript", "ts": "typescript"}
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


class _NewContext(Message):
    language: str | None = None
    cwd: str | None = None

    @property
    def native_language(self) -> str | None:
        return self.language and _LANGUAGES.get(self.language.lower(), self.language.lower())


class _Execution(_NewContext):
    code: str
    context: str | None = Field(None, alias="context_id")
    env: dict[str, str] | None = Field(None, alias="env_vars")


class _Lines(Stream):
    media_type = "application/x-ndjson"

    def last_words(self, error: HutchError) -> bytes | None:
        """Of a sandbox that has gone, the SDKs expect a cut connection."""
        said = CodeEvent("error", str(error), name=type(error).__name__)
        return None if isinstance(error, NotRunningError) else _line(said)


@routes.on("POST", "/execute")
async def execute(request: Request) -> Response:
    """The SDKs keep the timeout, by hanging up."""
    asked, visit = await body_of(request, _Execution), await Visit.begin(request)
    language = asked.native_language
    wanted = native(
        RunCode,
        code=asked.code,
        context=asked.context
        or (DEFAULT_CONTEXT if language in (None, _PYTHON) else re.sub(r"\W", "_", language or "")),
        create=not asked.context,
        language=language,
        cwd=await visit.resolve(None),
        env=asked.env or {},
    )

    async def lines() -> AsyncGenerator[bytes]:
        async with aclosing(code.run_while_heard(visit.sandbox, wanted, service(request).background)) as events:
            async for each in events:
                # JavaScript's timeout starts with the headers, and any byte would put Python's off.
                yield _line(each[1]) if each else b""

    return _Lines(lines())


@routes.on("POST", "/contexts")
async def create_context(request: Request) -> Response:
    asked, visit = await body_of(request, _NewContext), await Visit.begin(request)
    wanted = native(RunCode, code="", language=asked.native_language, cwd=await visit.resolve(asked.cwd))
    made = await code.open_context(visit.sandbox, str(uuid.uuid4()), wanted.language, wanted.cwd)
    return Json(next(map(_describe, made), {}))


@routes.on("GET", "/contexts")
async def list_contexts(request: Request) -> Response:
    return Json([_describe(each) for each in await code.contexts((await Visit.begin(request)).sandbox)])


@routes.on("DELETE", "/contexts/{context}")
async def remove_context(request: Request) -> Response:
    await code.remove_context((await Visit.begin(request)).sandbox, request.path_params["context"])
    return done()


@routes.on("POST", "/contexts/{context}/restart")
async def restart_context(request: Request) -> Response:
    await code.restart_context((await Visit.begin(request)).sandbox, request.path_params["context"])
    return done()


def _describe(context: CodeContext) -> dict[str, str]:
    return {"id": context.name, "language": context.language, "cwd": context.cwd}


def _line(event: CodeEvent) -> bytes:
    fields: dict[str, object]
    match event.type:
        case "stdout" | "stderr":
            fields = {"type": event.type, "text": event.text, "timestamp": time.time_ns()}
        case "error":
            fields = {"type": "error", "name": event.name, "value": event.text, "traceback": event.traceback}
        case "end":
            fields = {"type": "number_of_executions", "execution_count": event.count}
        case _:
            fields = {_FORMATS[kind]: content for kind, content in event.data.items() if kind in _FORMATS}
            if quoted := re.fullmatch(r"""(['"])(.*)\1""", event.plain, re.DOTALL):  # E2B shows a string bare.
                fields["text"] = quoted[2]
            extra = {kind: content for kind, content in event.data.items() if kind not in _FORMATS}
            fields |= {"type": "result", "is_main_result": event.type == "value", "extra": extra}
    return to_json(fields) + b"\n"
