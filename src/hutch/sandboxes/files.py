"""Files in a sandbox. The daemon relays their bytes, and never opens a path or unpacks a tree itself."""

import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass
from types import NoneType

from ..guest.framing import Kind
from ..models.errors import GuestError, TooLargeError
from ..models.fields import MAX_DISK
from ..models.records import FileEvent, FileInfo, Transfer
from ..models.requests import FileChange, OpenWatch
from ..models.units import format_size
from .channel import Arguments
from .sandbox import Sandbox

_WHOLE_TREE_SECONDS = 600
# An allowance for the image, on top of what the sandbox's own disk and memory can hold.
_IMAGE_SIZE = 2 << 30


@dataclass
class FilePage:
    entries: list[FileInfo]
    next_cursor: str | None


@dataclass
class WatchPage:
    """`ended` says that the directory was removed, so no more events will come."""

    events: list[FileEvent]
    next_cursor: int
    ended: bool


async def stat(sandbox: Sandbox, path: str, follow: bool) -> FileInfo:
    return await sandbox.channel.call("stat", {"path": path, "follow": follow}, FileInfo)


async def list_directory(sandbox: Sandbox, path: str, cursor: str) -> FilePage:
    page = await sandbox.channel.call("list", {"path": path, "cursor": cursor}, FilePage)
    if page.next_cursor is not None and not (page.entries and page.next_cursor > cursor):
        raise GuestError("The sandbox's agent sent a page that leads nowhere.")
    return page


async def measure(sandbox: Sandbox, path: str) -> int:
    return await sandbox.channel.call("measure", {"path": path}, int, seconds=_WHOLE_TREE_SECONDS)


async def change(sandbox: Sandbox, request: FileChange) -> None:
    arguments = {name: value for name, value in request if name != "id"} | {
        "request": request.id or secrets.token_hex(8)
    }
    await sandbox.channel.call("change", arguments, NoneType, seconds=_WHOLE_TREE_SECONDS)


async def write(sandbox: Sandbox, path: str, content: AsyncIterable[bytes], mode: int | None, user: str | None) -> None:
    await sandbox.channel.call("write", {"path": path, "mode": mode, "user": user}, NoneType, body=content)


async def unpack(sandbox: Sandbox, path: str, name: str, tree: AsyncIterable[bytes], user: str | None) -> Transfer:
    return await sandbox.channel.call("unpack", {"path": path, "name": name, "user": user}, Transfer, body=tree)


async def read(sandbox: Sandbox, path: str, offset: int, version: str | None) -> tuple[str, AsyncGenerator[bytes]]:
    """The file's version, for a reader that has to resume, and its content."""
    arguments = {"path": path, "offset": offset, "version": version, "limit": _download_limit(sandbox)}
    pieces = _download(sandbox, "read", arguments)
    if not re.fullmatch(rb"[0-9a-f-]{1,64}", found := await anext(pieces, b"")):
        await pieces.aclose()
        raise GuestError("The sandbox's agent sent a malformed file version.")
    return found.decode(), pieces


def pack(sandbox: Sandbox, path: str) -> AsyncGenerator[bytes]:
    return _download(sandbox, "pack", {"path": path})


async def open_watch(sandbox: Sandbox, id: str, request: OpenWatch) -> None:
    await sandbox.channel.call("watch", {"id": id, **dict(request)}, NoneType)


async def poll_watch(sandbox: Sandbox, id: str, cursor: int) -> WatchPage:
    return await sandbox.channel.call("poll_watch", {"id": id, "cursor": cursor}, WatchPage)


async def close_watch(sandbox: Sandbox, id: str) -> None:
    await sandbox.channel.call("close_watch", {"id": id}, NoneType)


def _download_limit(sandbox: Sandbox) -> int:
    """Without one, a sparse file would let the guest fill its owner's disk."""
    info = sandbox.info
    return info.disk + info.memory + _IMAGE_SIZE + MAX_DISK * bool(info.volumes or info.mounts)


async def _download(sandbox: Sandbox, call: str, arguments: Arguments) -> AsyncGenerator[bytes]:
    limit = _download_limit(sandbox)
    room = limit - arguments.get("offset", 0)
    async with aclosing(sandbox.channel.stream(call, arguments, {Kind.DATA})) as frames:
        async for kind, payload in frames:
            if kind == Kind.DATA:
                if (room := room - len(payload) - 1) < 0:
                    raise TooLargeError(f"The download is over {format_size(limit)}, more than the sandbox can hold.")
                yield payload
