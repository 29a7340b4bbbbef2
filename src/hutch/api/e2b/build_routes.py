"""The calls by which an SDK has a template built."""

from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ...models.e2b import API_PATH
from ..context import body, caller, project
from ..replies import Json, done
from . import catalog
from .builds import NewBuild, Plan, TemplateBuilds
from .routing import Message, Routes, body_of, query_of

routes = Routes()
_LINES_AT_ONCE = 100


class _Progress(Message):
    logs_offset: Annotated[int, Field(ge=0)] = 0
    limit: Annotated[int, Field(ge=0, le=_LINES_AT_ONCE)] = _LINES_AT_ONCE


def _builds(request: Request) -> TemplateBuilds:
    found: TemplateBuilds = request.app.state.builds
    return found


@routes.on("POST", "/v3/templates")
async def open_build(request: Request) -> Response:
    asked = await body_of(request, NewBuild)
    name, tag = catalog.split(asked.name)
    tags = [catalog.split(f"{name}:{each}")[1] for each in filter(None, [tag, *asked.tags])] or [catalog.DEFAULT_TAG]
    id = _builds(request).open(project(request), name, tags, asked)
    return Json(
        {"templateID": name, "buildID": id, "public": False, "names": [name], "aliases": [name], "tags": tags}, 202
    )


@routes.on("GET", "/templates/{template}/files/{files}")
async def offer_upload(request: Request) -> Response:
    ticket = _builds(request).expect_upload(caller(request), request.path_params["files"][:128])
    scheme = request.headers.get("x-forwarded-proto", request.url.scheme)
    url = request.url.replace(scheme=scheme, path=f"{API_PATH}/template-files/{ticket}/upload", query="")
    return Json({"present": False, "url": str(url)}, 201)


@routes.on("PUT", "/template-files/{ticket}/upload")
async def upload(request: Request) -> Response:
    await _builds(request).receive(request.path_params["ticket"], body(request))
    return done()


@routes.on("POST", "/v2/templates/{template}/builds/{build}")
async def start_build(request: Request) -> Response:
    plan = await body_of(request, Plan)
    _builds(request).start(_builds(request).find(project(request), request.path_params["build"]), plan)
    return Response(status_code=202)


@routes.on("GET", "/templates/{template}/builds/{build}/status")
async def describe_build(request: Request) -> Response:
    build, seen = _builds(request).find(project(request), request.path_params["build"]), query_of(request, _Progress)
    names = {"templateID": request.path_params["template"], "buildID": request.path_params["build"]}
    log = {"logs": [], "logEntries": build.log[seen.logs_offset : seen.logs_offset + seen.limit]}
    return Json({**names, **log, "status": build.status, **({"reason": build.reason} if build.reason else {})})
