"""The daemon itself."""

from fastapi import APIRouter, Request, Response

from ...models.records import Status
from ...operations.status import node_status
from ..context import node, project, service
from ..replies import Json, done

router = APIRouter(tags=["node"])


@router.get("/healthz")
async def health() -> Response:
    """The only route that needs no token."""
    return Json({"status": "ok"})


@router.get("/api/v1/status", response_model=Status)
async def get_status(request: Request) -> Response:
    return Json(node_status(service(request), project(request), node(request).url))


@router.post("/api/v1/shutdown", status_code=204)
async def shut_down(request: Request) -> Response:
    """Empties the pools and stops the daemon. Sandboxes keep running, and the next daemon adopts them."""
    await service(request).pools.drain()
    node(request).shut_down()
    return done()
