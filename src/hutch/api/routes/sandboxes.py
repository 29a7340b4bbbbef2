"""Sandboxes and their history."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request, Response

from ...models.errors import InvalidError
from ...models.records import Event, SandboxInfo
from ...models.requests import MAX_OFFSET, CreateSandbox, Extend, RenewLease
from ..context import find, project, service
from ..replies import Json, done

router = APIRouter(tags=["sandboxes"])
PageSize = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[int | None, Query(ge=0, le=MAX_OFFSET)]


@dataclass
class SandboxPage:
    sandboxes: list[SandboxInfo]
    next_cursor: int | None


@dataclass
class EventPage:
    events: list[Event]
    next_cursor: int | None


@router.post("/sandboxes", status_code=201, response_model=SandboxInfo)
async def create_sandbox(
    request: Request,
    options: CreateSandbox | None = None,
    idempotency_key: Annotated[str | None, Header(min_length=1, max_length=255)] = None,
) -> Response:
    """Returns when the sandbox is ready for a command. The status is 200 if it already existed."""
    info, new = await service(request).lifecycle.create(project(request), options or CreateSandbox(), idempotency_key)
    return Json(info, 201 if new else 200)


@router.get("/sandboxes", response_model=SandboxPage)
async def list_sandboxes(
    request: Request,
    tag: Annotated[list[str], Query(max_length=64, default_factory=list, description="KEY=VALUE; all must match")],
    destroyed: bool = False,
    cursor: Cursor = None,
    limit: PageSize = 100,
) -> Response:
    tags = {key: value for key, equals, value in (each.partition("=") for each in tag) if equals}
    if len(tags) != len(set(tag)):
        raise InvalidError("tag: must be KEY=VALUE, with each key once")
    return Json(SandboxPage(*await service(request).directory.page(project(request), tags, destroyed, cursor, limit)))


@router.get("/sandboxes/{sandbox}", response_model=SandboxInfo)
async def get_sandbox(request: Request, sandbox: str) -> Response:
    return Json((await find(request, sandbox)).info)


@router.delete("/sandboxes/{sandbox}", status_code=204)
async def destroy_sandbox(request: Request, sandbox: str) -> Response:
    await service(request).lifecycle.destroy(await find(request, sandbox))
    return done()


@router.post("/sandboxes/{sandbox}/extend", response_model=SandboxInfo)
async def extend_sandbox(request: Request, sandbox: str, extension: Extend) -> Response:
    await service(request).lifecycle.extend(found := await find(request, sandbox), extension.ttl)
    return Json(found.info)


@router.put("/sandboxes/{sandbox}/lease", status_code=204)
async def renew_lease(request: Request, sandbox: str, renewal: RenewLease) -> Response:
    """The sandbox is destroyed unless this is called again in time."""
    await service(request).lifecycle.renew_lease(await find(request, sandbox), renewal.lease)
    return done()


@router.get("/events", response_model=EventPage)
async def list_events(
    request: Request, sandbox: str | None = None, cursor: Cursor = None, limit: PageSize = 100
) -> Response:
    """Oldest first."""
    events = await service(request).directory.history(project(request), sandbox, cursor or 0, limit)
    return Json(EventPage(events, events[-1].id if len(events) == limit else None))
