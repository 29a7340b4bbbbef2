"""The daemon itself."""

from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ...models.health import Check, Occupant, Slo
from ...models.records import Collected, Status
from ...models.requests import CollectGarbage, ShutDown
from ...operations import backup
from ...operations.status import node_status
from ..context import OBSERVER, OPERATOR, caller, node, service
from ..replies import Json, Stream, done

router = APIRouter(tags=["node"])


@dataclass
class Collection:
    collected: list[Collected]


@dataclass
class Readiness:
    status: Literal["ok", "failed"]
    failed: list[str]


@dataclass
class Examination:
    status: Literal["ok", "warning", "failed"]
    checks: list[Check]


@dataclass
class SloList:
    slos: list[Slo]


@dataclass
class Storage:
    occupants: list[Occupant]


@dataclass
class Drain:
    """`tasks` and `sandboxes` are those of all projects that are still at work."""

    drained: bool
    tasks: int
    sandboxes: int


@router.get("/healthz")
async def check_liveness() -> Response:
    """It needs no token."""
    return Json({"status": "ok"})


@router.get("/readyz", response_model=Readiness)
async def check_readiness(request: Request) -> Response:
    """503 if a new sandbox or task would be refused. It needs no token."""
    failed = [check.name for check in await node(request).operations.health.readiness() if check.outcome == "failed"]
    return Json(Readiness("failed", failed), 503, {"Retry-After": "5"}) if failed else Json(Readiness("ok", []))


@router.get("/healthz/deep", response_model=Examination, dependencies=[OBSERVER])
@router.get("/api/v1/health", response_model=Examination, dependencies=[OBSERVER])
async def examine(request: Request) -> Response:
    """If a check has failed, the status of `/healthz/deep` is 503."""
    checks = await node(request).operations.health.depth()
    worst = max((check.outcome for check in checks), key=["ok", "warning", "failed"].index)
    return Json(Examination(worst, checks), 503 if worst == "failed" and "deep" in request.scope["path"] else 200)


@router.get("/metrics", response_class=Response, dependencies=[OBSERVER])
async def get_metrics(request: Request) -> Response:
    return Response(await node(request).operations.metrics(), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/api/v1/slos", response_model=SloList, dependencies=[OBSERVER])
async def list_slos(request: Request) -> Response:
    return Json(SloList(await node(request).operations.slos()))


@router.get("/api/v1/status", response_model=Status)
async def get_status(request: Request) -> Response:
    return Json(node_status(service(request), node(request).tasks, caller(request), node(request).url))


@router.get("/api/v1/storage", response_model=Storage, dependencies=[OBSERVER])
async def measure_storage(request: Request) -> Response:
    return Json(Storage(await node(request).operations.occupants()))


@router.post("/api/v1/gc", response_model=Collection, dependencies=[OPERATOR])
async def collect_garbage(request: Request, options: CollectGarbage | None = None) -> Response:
    return Json(Collection(await node(request).operations.collect_garbage(options or CollectGarbage())))


@router.get("/api/v1/drain", response_model=Drain, dependencies=[OBSERVER])
async def get_drain(request: Request) -> Response:
    sandboxes, at_work = service(request), node(request).tasks.scheduler.at_work()
    return Json(
        Drain(sandboxes.pressure.drained, len(at_work), sum(bool(each.machine) for each in sandboxes.directory))
    )


@router.put("/api/v1/drain", response_model=Drain, dependencies=[OPERATOR])
async def drain(request: Request) -> Response:
    """Refuses new work, also after a restart. What is under way goes on."""
    await node(request).operations.drain(True)
    return await get_drain(request)


@router.delete("/api/v1/drain", status_code=204, dependencies=[OPERATOR])
async def undrain(request: Request) -> Response:
    await node(request).operations.drain(False)
    return done()


@router.post("/api/v1/backups", status_code=200, response_class=Stream, dependencies=[OPERATOR])
async def back_up(request: Request) -> Response:
    """The whole home, keys and all, as a tar archive."""
    await node(request).operations.backlog.deliver()
    return Stream(backup.archive(node(request).operations.home, service(request)))


@router.post("/api/v1/shutdown", status_code=204, dependencies=[OPERATOR])
async def shut_down(request: Request, options: ShutDown | None = None) -> Response:
    """Pauses every sandbox, empties the pools and stops the daemon. If one cannot be paused, the daemon stays up."""
    if not (options and options.keep_running):
        await service(request).pauses.pause_all()
    await service(request).pools.hold("shutdown")
    node(request).operations.plan_to_stop()
    node(request).shut_down()
    return done()
