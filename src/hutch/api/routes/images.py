"""Images. A route that makes one sends frames of progress if those are accepted, and stops if its client goes."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from ...guest.framing import BEAT_SECONDS, MEDIA_TYPE, Kind, frame
from ...images.assembler import Report, quietly
from ...models.records import ImageInfo, to_json
from ...models.references import image_name
from ...models.requests import BuildImage, ImportImage, PullImage, SaveImage
from ..context import acted_on, body, project, service
from ..replies import BYTES_IN, Frames, Json, JsonStream, done

router = APIRouter(tags=["images"])
Job = Callable[[Report], Coroutine[Any, Any, ImageInfo]]
_JOB: dict[str, Any] = {"response_model": ImageInfo, "responses": {200: {"content": {MEDIA_TYPE: {}}}}}


@dataclass
class ImageList:
    images: list[ImageInfo]


@dataclass
class Upload:
    id: str


@router.get("/images", response_model=ImageList)
async def list_images(request: Request) -> Response:
    return Json(ImageList(service(request).images.describe(project(request))))


@router.post("/uploads", status_code=201, response_model=Upload, openapi_extra=BYTES_IN)
async def upload_archive(request: Request) -> Response:
    """A tar archive, compressed or not, for one import or build to use."""
    return Json(Upload(await service(request).builds.uploads.receive(project(request), body(request))), 201)


@router.post("/images/pull", **_JOB)
async def pull_image(request: Request, pull: PullImage) -> Response:
    acted_on(request, pull.name or pull.reference)
    return _answer(request, partial(service(request).builds.importer.pull, project(request), pull))


@router.post("/images/import", **_JOB)
async def import_image(request: Request, options: ImportImage) -> Response:
    acted_on(request, *filter(None, [options.name]))
    return _answer(request, partial(service(request).builds.importer.load, project(request), options))


@router.post("/images/build", **_JOB)
async def build_image(request: Request, build: BuildImage) -> Response:
    acted_on(request, build.name)
    return _answer(request, partial(service(request).builds.build, project(request), build))


@router.post("/images/save", **_JOB)
async def save_snapshot_as_image(request: Request, save: SaveImage) -> Response:
    acted_on(request, save.name)
    return _answer(request, partial(service(request).builds.save, project(request), save))


@router.get("/images/{image:path}", response_model=ImageInfo)
async def get_image(request: Request, image: str) -> Response:
    return Json(service(request).images.find(project(request), image_name(image)).info)


@router.delete("/images/{image:path}", status_code=204)
async def remove_image(request: Request, image: str) -> Response:
    """Sandboxes and snapshots that were made from it are not affected."""
    await service(request).images.remove(project(request), image_name(image))
    await service(request).garbage.collect_parts()
    return done()


def _answer(request: Request, job: Job) -> Response:
    if MEDIA_TYPE in request.headers.get("accept", ""):
        return Frames(_in_frames(job))
    return JsonStream(_result_alone(job))


async def _result_alone(job: Job) -> AsyncGenerator[bytes]:
    yield to_json(await job(quietly))


async def _in_frames(job: Job) -> AsyncGenerator[bytes]:
    news: asyncio.Queue[str] = asyncio.Queue(16)
    working = asyncio.create_task(job(news.put))
    reading = asyncio.create_task(news.get())
    try:
        while not working.done() or reading.done() or not news.empty():
            awaited: list[asyncio.Task[Any]] = [reading] if working.done() else [reading, working]
            if not (await asyncio.wait(awaited, timeout=BEAT_SECONDS, return_when=asyncio.FIRST_COMPLETED))[0]:
                yield frame(Kind.BEAT)
            elif reading.done():
                yield frame(Kind.DATA, reading.result()[: 1 << 20].encode(errors="replace"))
                reading = asyncio.create_task(news.get())
        yield frame(Kind.RESULT, to_json(working.result()))
    finally:
        reading.cancel()
        working.cancel()
        await asyncio.gather(working, return_exceptions=True)
