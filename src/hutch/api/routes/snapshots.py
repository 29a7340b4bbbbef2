"""Snapshots."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from ...models.records import SnapshotInfo
from ...models.requests import Fork, TakeSnapshot
from ..context import Cursor, IdempotencyKey, PageSize, TagFilter, acted_on, find, project, service, tags_of
from ..replies import Json, done
from .sandboxes import SandboxList

router = APIRouter(tags=["snapshots"])


@dataclass
class SnapshotPage:
    snapshots: list[SnapshotInfo]
    next_cursor: int | None


@router.post("/sandboxes/{sandbox}/snapshots", status_code=201, response_model=SnapshotInfo)
async def take_snapshot(
    request: Request, sandbox: str, options: TakeSnapshot | None = None, idempotency_key: IdempotencyKey = None
) -> Response:
    """Returns when the snapshot is on disk. The status is 200 if it already existed."""
    found = await find(request, sandbox)
    info, new = await service(request).taking.take(found, options or TakeSnapshot(), idempotency_key)
    acted_on(request, info.id)
    return Json(info, 201 if new else 200)


@router.get("/snapshots", response_model=SnapshotPage)
async def list_snapshots(
    request: Request,
    tag: TagFilter,
    sandbox: str | None = None,
    deleted: bool = False,
    cursor: Cursor = None,
    limit: PageSize = 100,
) -> Response:
    """Newest first. With `sandbox`, those in its history. With `deleted`, also the deleted ones that the tree needs."""
    owner = (await find(request, sandbox)).info if sandbox else None
    page = service(request).snapshots.page(project(request), owner, tags_of(tag), deleted, cursor, limit)
    return Json(SnapshotPage(*page))


@router.get("/snapshots/{snapshot}", response_model=SnapshotInfo)
async def get_snapshot(request: Request, snapshot: str) -> Response:
    return Json(service(request).snapshots.find(project(request), snapshot).info)


@router.post("/snapshots/{snapshot}/fork", status_code=201, response_model=SandboxList)
async def fork_snapshot(
    request: Request, snapshot: str, options: Fork | None = None, idempotency_key: IdempotencyKey = None
) -> Response:
    """Makes all the forks or none."""
    source = service(request).snapshots.find(project(request), snapshot)
    forks = await service(request).forks.fork(source, options or Fork(), idempotency_key)
    acted_on(request, source.info.id, *(each.id for each in forks))
    return Json(SandboxList(forks), 201)


@router.delete("/snapshots/{snapshot}", status_code=204)
async def delete_snapshot(request: Request, snapshot: str) -> Response:
    """What was made from it is not affected."""
    snapshots = service(request).snapshots
    acted_on(request, (found := snapshots.find(project(request), snapshot)).info.id)
    await snapshots.delete([found])
    return done()
