"""The code interpreter."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from ...models.code import CodeContext
from ...models.fields import ClientId
from ...models.records import to_json
from ...models.requests import RunCode
from ...sandboxes import code
from ..context import reach
from ..replies import EventStream, Json, done

router = APIRouter(prefix="/sandboxes/{sandbox}", tags=["code"])


@dataclass
class ContextList:
    contexts: list[CodeContext]


@router.post("/code", status_code=200, response_class=EventStream)
async def run_code(request: Request, sandbox: str, run: RunCode) -> Response:
    """Each event's id is the `offset` from which the same request would go on."""
    found = await reach(request, sandbox)

    async def events() -> AsyncGenerator[bytes]:
        async with aclosing(code.run(found, run)) as answers:
            async for each in answers:
                yield b"id: %d\ndata: %b\n\n" % (each[0], to_json(each[1])) if each else b":\n\n"

    return EventStream(events())


@router.delete("/code/{run}", status_code=204)
async def interrupt_code(request: Request, sandbox: str, run: ClientId) -> Response:
    await code.interrupt(await reach(request, sandbox), run)
    return done()


@router.get("/contexts", response_model=ContextList)
async def list_contexts(request: Request, sandbox: str) -> Response:
    return Json(ContextList(await code.contexts(await reach(request, sandbox))))


@router.delete("/contexts/{context}", status_code=204)
async def remove_context(request: Request, sandbox: str, context: ClientId) -> Response:
    await code.remove_context(await reach(request, sandbox), context)
    return done()
