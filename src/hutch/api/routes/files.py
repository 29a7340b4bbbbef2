"""Files, trees and watches. A relative path starts from the sandbox's working directory."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from ...guest.framing import HEADER, Kind, json_frame
from ...models.fields import ClientId, User
from ...models.records import FileInfo, Transfer
from ...models.requests import FileChange, OpenWatch
from ...sandboxes import files
from ..context import Offset, body, file_name, reach
from ..replies import BYTES_IN, Frames, Json, Stream, done

router = APIRouter(prefix="/sandboxes/{sandbox}", tags=["files"])
OctalMode = Annotated[str | None, Query(pattern="^[0-7]{1,4}$")]


@dataclass
class TreeSize:
    bytes: int


@router.get("/files/content", response_class=Stream)
async def read_file(
    request: Request, sandbox: str, path: str, offset: Offset = 0, version: ClientId | None = None
) -> Response:
    """To resume, pass the first reply's `Hutch-Version` header as `version`: a file that has changed is refused."""
    version, content = await files.read(await reach(request, sandbox), file_name(request), offset, version)
    return Stream(content, headers={"Hutch-Version": version})


@router.put("/files/content", status_code=204, openapi_extra=BYTES_IN)
async def write_file(
    request: Request, sandbox: str, path: str, mode: OctalMode = None, user: User | None = None
) -> Response:
    """The file appears whole or not at all."""
    bits = int(mode, 8) if mode else None
    await files.write(await reach(request, sandbox), file_name(request), body(request), bits, user)
    return done()


@router.get("/files/tree", response_class=Frames)
async def download_tree(request: Request, sandbox: str, path: str) -> Response:
    """A file or a directory as a tree stream, in DATA frames."""
    return Frames(_in_frames(files.pack(await reach(request, sandbox), file_name(request))))


@router.put("/files/tree", response_model=Transfer, openapi_extra=BYTES_IN)
async def upload_tree(request: Request, sandbox: str, path: str, name: str, user: User | None = None) -> Response:
    """Unpacks a tree stream at `path`. If that ends with a slash, or is a directory and the stream a file,
    the stream goes into it as `name`."""
    found = await reach(request, sandbox)
    return Json(await files.unpack(found, file_name(request), file_name(request, "name"), body(request), user))


@router.get("/files/stat", response_model=FileInfo)
async def stat_file(request: Request, sandbox: str, path: str, follow: bool = False) -> Response:
    return Json(await files.stat(await reach(request, sandbox), file_name(request), follow))


@router.get("/files/list", response_model=files.FilePage)
async def list_directory(request: Request, sandbox: str, path: str, cursor: str | None = None) -> Response:
    after = file_name(request, "cursor") if cursor else ""
    return Json(await files.list_directory(await reach(request, sandbox), file_name(request), after))


@router.get("/files/size", response_model=TreeSize)
async def measure_tree(request: Request, sandbox: str, path: str) -> Response:
    return Json(TreeSize(await files.measure(await reach(request, sandbox), file_name(request))))


@router.post("/files/changes", status_code=204)
async def change_file(request: Request, sandbox: str, change: FileChange) -> Response:
    """A change with the `id` of one that succeeded is not made again."""
    await files.change(await reach(request, sandbox), change)
    return done()


@router.put("/watches/{watch}", status_code=204)
async def open_watch(request: Request, sandbox: str, watch: ClientId, options: OpenWatch) -> Response:
    await files.open_watch(await reach(request, sandbox), watch, options)
    return done()


@router.get("/watches/{watch}", response_model=files.WatchPage)
async def poll_watch(request: Request, sandbox: str, watch: ClientId, cursor: Offset = 0) -> Response:
    """Waits up to 10 seconds for an event."""
    return Json(await files.poll_watch(await reach(request, sandbox), watch, cursor))


@router.delete("/watches/{watch}", status_code=204)
async def close_watch(request: Request, sandbox: str, watch: ClientId) -> Response:
    await files.close_watch(await reach(request, sandbox), watch)
    return done()


async def _in_frames(pieces: AsyncGenerator[bytes]) -> AsyncGenerator[bytes]:
    async with aclosing(pieces):
        async for piece in pieces:
            yield HEADER.pack(Kind.DATA, len(piece))  # Apart, which saves a copy at each end.
            yield piece
    yield json_frame(Kind.RESULT, None)
