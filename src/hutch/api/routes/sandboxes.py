"""Sandboxes and their history."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from ...models.records import Event, Sample, SandboxInfo
from ...models.requests import ChangeSandbox, CreateSandbox, Extend, Fork, RenewLease, Restore, Resume
from ..context import Cursor, IdempotencyKey, PageSize, TagFilter, acted_on, find, project, service, tags_of
from ..replies import Json, done

router = APIRouter(tags=["sandboxes"])


@dataclass
class SandboxList:
    sandboxes: list[SandboxInfo]


@dataclass
class SandboxPage:
    sandboxes: list[SandboxInfo]
    next_cursor: int | None


@dataclass
class Usage:
    samples: list[Sample]


@dataclass
class EventPage:
    events: list[Event]
    next_cursor: int | None


@router.post("/sandboxes", status_code=201, response_model=SandboxInfo)
async def create_sandbox(
    request: Request,
    options: CreateSandbox | None = None,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Returns when the sandbox is ready for a command. The status is 200 if it already existed."""
    made, new = await service(request).create(project(request), options or CreateSandbox(), idempotency_key)
    acted_on(request, made.info.id)
    return Json(made.info, 201 if new else 200)


@router.get("/sandboxes", response_model=SandboxPage)
async def list_sandboxes(
    request: Request,
    tag: TagFilter,
    destroyed: bool = False,
    cursor: Cursor = None,
    limit: PageSize = 100,
) -> Response:
    tags = tags_of(tag)
    return Json(SandboxPage(*await service(request).directory.page(project(request), tags, destroyed, cursor, limit)))


@router.get("/sandboxes/{sandbox}", response_model=SandboxInfo)
async def get_sandbox(request: Request, sandbox: str) -> Response:
    return Json((await find(request, sandbox)).info)


@router.delete("/sandboxes/{sandbox}", status_code=204)
async def destroy_sandbox(request: Request, sandbox: str, force: bool = False) -> Response:
    """Without `force`, it is refused if writes to a bucket cannot be flushed."""
    await service(request).mounts.destroy(await find(request, sandbox), force)
    return done()


@router.patch("/sandboxes/{sandbox}", response_model=SandboxInfo)
async def change_sandbox(request: Request, sandbox: str, change: ChangeSandbox) -> Response:
    """Connections that the new rules forbid have been cut when this returns."""
    await service(request).changes.change(found := await find(request, sandbox), change)
    return Json(found.info)


@router.post("/sandboxes/{sandbox}/extend", response_model=SandboxInfo)
async def extend_sandbox(request: Request, sandbox: str, extension: Extend) -> Response:
    await service(request).lifecycle.extend(found := await find(request, sandbox), extension.ttl)
    return Json(found.info)


@router.post("/sandboxes/{sandbox}/pause", response_model=SandboxInfo)
async def pause_sandbox(request: Request, sandbox: str) -> Response:
    """Requests that are under way stand still until it is resumed."""
    await service(request).pauses.pause(found := await find(request, sandbox), "request")
    return Json(found.info)


@router.post("/sandboxes/{sandbox}/resume", response_model=SandboxInfo)
async def resume_sandbox(request: Request, sandbox: str, options: Resume | None = None) -> Response:
    await service(request).pauses.resume(found := await find(request, sandbox), options.ttl if options else None)
    return Json(found.info)


@router.post("/sandboxes/{sandbox}/fork", status_code=201, response_model=SandboxList)
async def fork_sandbox(
    request: Request, sandbox: str, options: Fork | None = None, idempotency_key: IdempotencyKey = None
) -> Response:
    """Makes all the forks or none."""
    forks = await service(request).forks.fork(await find(request, sandbox), options or Fork(), idempotency_key)
    acted_on(request, *(each.id for each in forks))
    return Json(SandboxList(forks), 201)


@router.post("/sandboxes/{sandbox}/restore", response_model=SandboxInfo)
async def restore_sandbox(
    request: Request, sandbox: str, restore: Restore, idempotency_key: IdempotencyKey = None
) -> Response:
    """Rewinds it to a snapshot in its history, after saving the state that it leaves."""
    await service(request).rewinds.restore(found := await find(request, sandbox), restore, idempotency_key)
    return Json(found.info)


@router.put("/sandboxes/{sandbox}/lease", status_code=204)
async def renew_lease(request: Request, sandbox: str, renewal: RenewLease) -> Response:
    """The sandbox is destroyed unless this is called again in time."""
    await service(request).supervisor.renew_lease(await find(request, sandbox), renewal.lease)
    return done()


@router.get("/sandboxes/{sandbox}/usage", response_model=Usage)
async def get_usage(request: Request, sandbox: str) -> Response:
    """Oldest first: every 5 seconds of the last hour, from when it was first asked for."""
    return Json(Usage(await service(request).usage.of(await find(request, sandbox))))


@router.get("/events", response_model=EventPage)
async def list_events(
    request: Request,
    sandbox: str | None = None,
    type: str | None = None,
    newest_first: bool = False,
    cursor: Cursor = None,
    limit: PageSize = 100,
) -> Response:
    events = await service(request).directory.history(project(request), sandbox, cursor, limit, type, newest_first)
    return Json(EventPage(events, events[-1].id if len(events) == limit else None))
