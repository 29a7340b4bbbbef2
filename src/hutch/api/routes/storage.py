"""Volumes, and mounts of buckets."""

from dataclasses import dataclass

from fastapi import APIRouter, Request, Response

from ...models.access import CreateVolume, MountBucket, Unmount
from ...models.fields import Name
from ...models.records import SandboxInfo, VolumeInfo
from ..context import find, project, service
from ..replies import Json, done

router = APIRouter(tags=["storage"])


@dataclass
class VolumeList:
    volumes: list[VolumeInfo]


@router.get("/volumes", response_model=VolumeList)
async def list_volumes(request: Request) -> Response:
    sandboxes = service(request)
    return Json(VolumeList([sandboxes.attachments.describe(each) for each in sandboxes.volumes.of(project(request))]))


@router.put("/volumes/{volume}", status_code=201, response_model=VolumeInfo)
async def create_volume(request: Request, volume: Name, options: CreateVolume | None = None) -> Response:
    """The status is 200 if it already existed, with that size."""
    info, new = await service(request).attachments.create(project(request), volume, (options or CreateVolume()).size)
    return Json(info, 201 if new else 200)


@router.get("/volumes/{volume}", response_model=VolumeInfo)
async def get_volume(request: Request, volume: str) -> Response:
    sandboxes = service(request)
    return Json(sandboxes.attachments.describe(sandboxes.volumes.find(project(request), volume)))


@router.delete("/volumes/{volume}", status_code=204)
async def remove_volume(request: Request, volume: str) -> Response:
    await service(request).attachments.remove(project(request), volume)
    return done()


@router.post("/sandboxes/{sandbox}/mount", response_model=SandboxInfo)
async def mount_bucket(request: Request, sandbox: str, mount: MountBucket) -> Response:
    """Mounting the same bucket at the same path again gives it new keys."""
    await service(request).mounts.mount(found := await find(request, sandbox), mount)
    return Json(found.info)


@router.post("/sandboxes/{sandbox}/unmount", response_model=SandboxInfo)
async def unmount_bucket(request: Request, sandbox: str, unmount: Unmount) -> Response:
    """Flushes its writes first."""
    await service(request).mounts.unmount(found := await find(request, sandbox), unmount)
    return Json(found.info)
