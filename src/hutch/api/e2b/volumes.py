"""Volumes and their contents."""

import contextlib
import errno
import os
import posixpath
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ...images.base import USER_ID
from ...models.access import CreateVolume
from ...models.errors import ConflictError, InvalidError, NotFoundError, file_error
from ...models.fields import GuestPath, Mode, Name
from ...models.requests import ChangeMode, ChangeOwner, Remove
from ...sandboxes import files
from ...sandboxes.sandbox import Sandbox
from ...store.volumes import VolumeRecord
from ..context import acted_on, body, caller, node, project, service
from ..replies import Json, Stream, done
from .credentials import Credentials
from .files import look, moment
from .routing import Message, Routes, body_of, native, query_of
from .volume_visits import unvisited, visiting

routes = Routes()
_CONTENT = "/volumecontent/{volume}"
_Id = Annotated[int, Field(ge=0, lt=1 << 31)]


class _NewVolume(Message):
    name: Name


class _Rights(Message):
    uid: _Id | None = None
    gid: _Id | None = None
    mode: Mode | None = None

    def owner(self, uid: int = USER_ID, gid: int = USER_ID) -> str:
        return f"{uid if self.uid is None else self.uid}:{gid if self.gid is None else self.gid}"


class _Place(_Rights):
    path: GuestPath
    depth: Annotated[int, Field(ge=1)] = 1
    force: bool = False


class _Contents:
    def __init__(self, sandbox: Sandbox, asked: _Place) -> None:
        self.sandbox, self.asked = sandbox, asked
        self.path = posixpath.normpath("/" + asked.path.lstrip("/"))

    async def describe(self, status: int = 200) -> Response:
        return Json(self.entry(await files.details(self.sandbox, self.path)), status)

    def entry(self, file: files.FileDetails) -> dict[str, object]:
        fields = {name: getattr(file, name) for name in ("name", "size", "mode", "uid", "gid")}
        times = {name: moment(getattr(file, name)) for name in ("atime", "mtime", "ctime")}
        where = {"path": file.path, "type": file.type.replace("other", "unknown")}
        return fields | times | where | ({"target": file.target} if file.target else {})

    async def refuse_unless_forced(self) -> None:
        """If it is there, or its directory is not."""
        if not self.asked.force:
            await files.stat(self.sandbox, posixpath.dirname(self.path), follow=True)
            if await look(self.sandbox, self.path):
                raise file_error(errno.EEXIST, os.strerror(errno.EEXIST), self.asked.path)


@routes.on("POST", "/volumes")
async def create(request: Request) -> Response:
    sandboxes, name = service(request), (await body_of(request, _NewVolume)).name
    if not (await sandboxes.attachments.create(project(request), name, CreateVolume().size))[1]:
        raise ConflictError(f"There is already a volume called {name}.")
    return Json(_with_token(request, sandboxes.volumes.find(project(request), name)), 201)


@routes.on("GET", "/volumes")
async def list_volumes(request: Request) -> Response:
    return Json([{"volumeID": each.id, "name": each.name} for each in service(request).volumes.of(project(request))])


@routes.on("GET", "/volumes/{volume}")
async def describe(request: Request) -> Response:
    return Json(_with_token(request, _find(request)))


@routes.on("DELETE", "/volumes/{volume}")
async def remove(request: Request) -> Response:
    async with unvisited(project(request), [name := _find(request).name]):
        await service(request).attachments.remove(project(request), name)
    return done()


@routes.on("GET", f"{_CONTENT}/path")
async def describe_path(request: Request) -> Response:
    async with _opened(request) as contents:
        return await contents.describe()


@routes.on("PATCH", f"{_CONTENT}/path")
async def change_rights(request: Request) -> Response:
    rights = await body_of(request, _Rights)
    async with _opened(request) as contents:
        sandbox, path = contents.sandbox, contents.path
        if (rights.uid, rights.gid) != (None, None):
            old = await files.stat(sandbox, path, follow=True)
            await files.change(
                sandbox, native(ChangeOwner, action="chown", path=path, user=rights.owner(old.uid, old.gid))
            )
        if rights.mode is not None:
            await files.change(sandbox, native(ChangeMode, action="chmod", path=path, mode=rights.mode))
        return await contents.describe()


@routes.on("DELETE", f"{_CONTENT}/path")
async def remove_path(request: Request) -> Response:
    async with _opened(request) as contents:
        if contents.path == "/":
            raise InvalidError("path: the top of a volume cannot be removed")
        await files.change(contents.sandbox, native(Remove, action="remove", path=contents.path, recursive=True))
    return done()


@routes.on("GET", f"{_CONTENT}/dir")
async def list_directory(request: Request) -> Response:
    async with _opened(request) as contents:
        return Json(
            [contents.entry(each) for each in await files.walk(contents.sandbox, contents.path, contents.asked.depth)]
        )


@routes.on("POST", f"{_CONTENT}/dir")
async def make_directory(request: Request) -> Response:
    async with _opened(request) as contents:
        await contents.refuse_unless_forced()
        asked = contents.asked
        await files.mkdir_for(
            contents.sandbox, contents.path, asked.owner(), 0o755 if asked.mode is None else asked.mode
        )
        return await contents.describe(201)


@routes.on("GET", f"{_CONTENT}/file")
async def read_file(request: Request) -> Response:
    async def content() -> AsyncGenerator[bytes]:
        async with _opened(request) as contents:
            _, pieces = await files.read(contents.sandbox, contents.path, 0, None)
            async with contextlib.aclosing(pieces):
                async for piece in pieces:
                    yield piece

    return Stream(content())


@routes.on("PUT", f"{_CONTENT}/file")
async def write_file(request: Request) -> Response:
    async with _opened(request) as contents:
        await contents.refuse_unless_forced()
        asked = contents.asked
        await files.write_for(contents.sandbox, contents.path, body(request), asked.owner(), asked.mode, {})
        return await contents.describe(201)


@contextlib.asynccontextmanager
async def _opened(request: Request) -> AsyncIterator[_Contents]:
    asked = query_of(request, _Place)
    async with visiting(service(request), _find(request)) as sandbox:
        yield _Contents(sandbox, asked)


def _find(request: Request) -> VolumeRecord:
    volume = service(request).volumes.with_id(id := request.path_params["volume"])
    if not volume or volume.project != project(request):
        raise NotFoundError(f"There is no volume {id!r:.80}.")
    return volume


def _with_token(request: Request, volume: VolumeRecord) -> dict[str, str]:
    acted_on(request, volume.name)
    token = Credentials(node(request)).for_volume(volume.id, caller(request))
    return {"volumeID": volume.id, "name": volume.name, "token": token}
