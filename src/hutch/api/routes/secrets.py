"""Secrets. No route gives a value back."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from ...models.access import SecretName, SetSecret
from ...models.records import SecretInfo
from ..context import project, service
from ..replies import Json, done

router = APIRouter(prefix="/secrets", tags=["secrets"])


@dataclass
class SecretList:
    secrets: list[SecretInfo]


@router.get("", response_model=SecretList)
async def list_secrets(request: Request) -> Response:
    return Json(SecretList(service(request).secrets.describe(project(request))))


@router.put("/{secret}", response_model=SecretInfo)
async def set_secret(request: Request, secret: SecretName, options: SetSecret) -> Response:
    """When this returns, sandboxes that have it use the new value."""
    return Json(await service(request).secrets.set(project(request), secret, options))


@router.get("/{secret}", response_model=SecretInfo)
async def get_secret(request: Request, secret: str) -> Response:
    return Json(service(request).secrets.find(project(request), secret).info)


@router.delete("/{secret}", status_code=204)
async def remove_secret(request: Request, secret: str) -> Response:
    await service(request).secrets.remove(project(request), secret)
    return done()
