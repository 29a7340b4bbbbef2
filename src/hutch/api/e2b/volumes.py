"""Volumes. The daemon opens no guest's files, so their contents are reached through a sandbox that has them."""

import asyncio
import contextlib
import errno
import os
import posixpath
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from typing import Annotated

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from ...models.access import CreateVolume, NetworkRules
from ...models.errors import ConflictError, InvalidError, NotFoundError, file_error
from ...models.fields import GuestPath, Mode, Name
from ...models.requests import ChangeMode, ChangeOwner, CreateSandbox, Remove
from ...sandboxes import files
from ...sandboxes.sandbox import Sandbox
from ...store.volumes import VolumeRecord
from ..context import body, project, service
from ..replies import Json, Stream, done
from .credentials import token
from .files import look, moment
from .routing import Message, Routes, body_of, native, query_of

routes = Routes()
_CONTENT = "/volumecontent/{volume}"
_MOUNT, _LONGEST_VISIT, _USER_ID = "/mnt/volume", 3600, 1000
_Id = Annotated[int, Field(ge=0, lt=1 << 31)]
_turns: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()


class _NewVolume(Message):
    name: Name


class _Rights(Message):
    uid: _Id | None = None
    gid: _Id | None = None
    mode: Mode | None = None

    def owner(self, uid: int = _USER_ID, gid: int = _USER_ID) -> str:
        return f"{uid if self.uid is None else self.uid}:{gid if self.gid is None else self.gid}"


class _Place(_Rights):
    path: GuestPath
    depth: Annotated[int, Field(ge=1)] = 1
    force: bool = False


class _Contents:
    """`path` is where the request's own is in the sandbox."""

    def __init__(self, sandbox: Sandbox, top: str, asked: _Place) -> None:
        self.sandbox, self.asked, self._top = sandbox, asked, top
        self.path = posixpath.normpath(f"{top}/{posixpath.normpath('/' + asked.path.lstrip('/'))}")

    async def describe(self, status: int = 200) -> Response:
        return Json(self.entry(await files.details(self.sandbox, self.path)), status)

    def entry(self, file: files.FileDetails) -> dict[str, object]:
        fields = {name: getattr(file, name) for name in ("name", "size", "mode", "uid", "gid")}
        times = {name: moment(getattr(file, name)) for name in ("atime", "mtime", "ctime")}
        where = {"path": file.path.removeprefix(self._top) or "/", "type": file.type.replace("other", "unknown")}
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
    if posixpath.normpath(f"/{query_of(request, _Place).path.lstrip('/')}") == "/":
        raise InvalidError("path: the top of a volume cannot be removed")
    async with _opened(request) as contents:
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
async def unvisited(project: str, names: Iterable[str]) -> AsyncIterator[None]:
    """No sandbox has those volumes meanwhile merely for a call on their contents."""
    async with contextlib.AsyncExitStack() as turns:
        for name in sorted(set(names)):
            await turns.enter_async_context(_turns.setdefault((project, name), asyncio.Lock()))
        yield


@contextlib.asynccontextmanager
async def _opened(request: Request) -> AsyncIterator[_Contents]:
    """In the sandbox that has the volume, or else in one that is made for the call."""
    sandboxes, asked, volume = service(request), query_of(request, _Place), _find(request)
    async with contextlib.AsyncExitStack() as undo:
        await undo.enter_async_context(unvisited(volume.project, [volume.name]))
        users = sandboxes.attachments.describe(volume)
        if id := users.writer or next(iter(users.readers), None):
            await undo.aclose()
            sandbox = await sandboxes.directory.find(volume.project, id)
            if not sandbox.machine:
                raise ConflictError(f"Sandbox {sandbox.label} has the volume, and is {sandbox.info.state}.")
        else:
            closed, tags = NetworkRules.model_validate("none"), {"e2b/volume": volume.name}
            wanted = CreateSandbox(volumes={_MOUNT: volume.name}, network=closed, ttl=_LONGEST_VISIT, tags=tags)
            sandbox, _ = await sandboxes.create(volume.project, wanted)
            undo.push_async_callback(sandboxes.lifecycle.destroy, sandbox, "the call on its volume has ended")
        top = next(path for path, name in sandbox.info.volumes.items() if name.partition(":")[0] == volume.name)
        yield _Contents(sandbox, top, asked)


def _find(request: Request) -> VolumeRecord:
    volume = service(request).volumes.with_id(id := request.path_params["volume"])
    if not volume or volume.project != project(request):
        raise NotFoundError(f"There is no volume {id!r:.80}.")
    return volume


def _with_token(request: Request, volume: VolumeRecord) -> dict[str, str]:
    return {"volumeID": volume.id, "name": volume.name, "token": token(service(request).keyring, "volume", volume.id)}
