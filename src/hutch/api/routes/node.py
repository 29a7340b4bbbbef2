"""The daemon itself."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from ...models.records import Collected, Status
from ...models.requests import CollectGarbage, ShutDown
from ...operations.status import node_status
from ..context import node, project, service
from ..replies import Json, done

router = APIRouter(tags=["node"])


@dataclass
class Collection:
    collected: list[Collected]


@router.get("/healthz")
async def health() -> Response:
    """The only route that needs no token."""
    return Json({"status": "ok"})


@router.get("/api/v1/status", response_model=Status)
async def get_status(request: Request) -> Response:
    return Json(node_status(service(request), node(request).tasks, project(request), node(request).url))


@router.post("/api/v1/gc", response_model=Collection)
async def collect_garbage(request: Request, options: CollectGarbage | None = None) -> Response:
    options = options or CollectGarbage()
    return Json(Collection(await service(request).garbage.collect(options.dry_run, options.all)))


@router.post("/api/v1/shutdown", status_code=204)
async def shut_down(request: Request, options: ShutDown | None = None) -> Response:
    """Pauses every sandbox, empties the pools and stops the daemon. If one cannot be paused, the daemon stays up."""
    if not (options and options.keep_running):
        await service(request).pauses.pause_all()
    await service(request).pools.drain()
    node(request).shut_down()
    return done()
