"""Warm pools."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from ...models.records import PoolInfo
from ...models.requests import SetPool
from ..context import project, service
from ..replies import Json, done

router = APIRouter(prefix="/pools", tags=["pools"])


@dataclass
class PoolList:
    pools: list[PoolInfo]


@router.get("", response_model=PoolList)
async def list_pools(request: Request) -> Response:
    return Json(PoolList(service(request).pools.describe(project(request))))


@router.put("/{source:path}", response_model=PoolInfo)
async def set_pool(request: Request, source: str, pool: SetPool) -> Response:
    """`source` is an image or a snapshot."""
    return Json(await service(request).pools.resize(project(request), source, pool.size))


@router.delete("/{source:path}", status_code=204)
async def remove_pool(request: Request, source: str) -> Response:
    await service(request).pools.resize(project(request), source, 0)
    return done()
