"""Files in a sandbox. The daemon relays their bytes, and never opens a path or unpacks a tree itself."""

import copy
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass
from types import NoneType
from typing import Any, Literal, cast

from ..guest.framing import Kind
from ..models.errors import GuestError, TooLargeError
from ..models.fields import MAX_DISK
from ..models.records import FileEvent, FileInfo, Transfer
from ..models.requests import FileChange, OpenWatch
from ..models.units import format_size
from .channel import Arguments, Channel
from .sandbox import Sandbox

_WHOLE_TREE_SECONDS = 600
_MOST_WALKED = 32 << 20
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


@dataclass
class FileDetails(FileInfo):
    """`attributes` are the extended ones. A link is `resolved` to a path, and `leads_to` what is there."""

    owner: str
    group: str
    atime: float
    ctime: float
    attributes: dict[str, str]
    resolved: str | None
    leads_to: Literal["file", "directory"] | None


@dataclass
class _DetailedPage(FilePage):
    entries: list[FileDetails]  # type: ignore[assignment]


class _Confining:
    def __init__(self, channel: Channel, mount: str) -> None:
        self._channel, self._within = channel, {"within": mount}

    def call(self, name: str, arguments: Arguments, *more: Any, **options: Any) -> object:
        return self._channel.call(name, arguments | self._within, *more, **options)

    def stream(self, name: str, arguments: Arguments, *more: Any) -> object:
        return self._channel.stream(name, arguments | self._within, *more)


def within(sandbox: Sandbox, mount: str) -> Sandbox:
    """For the functions here: the sandbox with that mount as its root, which no link leads out of."""
    (view := copy.copy(sandbox)).channel = cast(Channel, _Confining(sandbox.channel, mount))
    return view


async def stat(sandbox: Sandbox, path: str, follow: bool) -> FileInfo:
    return await sandbox.channel.call("stat", {"path": path, "follow": follow}, FileInfo)


async def details(sandbox: Sandbox, path: str) -> FileDetails:
    return await sandbox.channel.call("stat", {"path": path, "follow": False, "detailed": True}, FileDetails)


async def walk(sandbox: Sandbox, path: str, depth: int) -> list[FileDetails]:
    """What is up to `depth` levels below it, each directory followed by its own entries."""
    found: list[FileDetails] = []
    room, due = _MOST_WALKED, [(await details(sandbox, path), 0)]
    while due:
        entry, level = due.pop()
        found += [entry] * bool(level)
        cursor = "" if not level or (entry.type == "directory" and level < depth) else None
        below: list[FileDetails] = []
        while cursor is not None:
            page = await _list(sandbox, entry.path, cursor, _DetailedPage)
            below, cursor = below + page.entries, page.next_cursor
            if (room := room - sum(len(repr(each)) for each in page.entries)) < 0:
                raise TooLargeError(f"The listing is over {format_size(_MOST_WALKED)}; ask for fewer levels.")
        due += [(each, level + 1) for each in reversed(below)]
    return found


async def list_directory(sandbox: Sandbox, path: str, cursor: str) -> FilePage:
    return await _list(sandbox, path, cursor, FilePage)


async def _list[Page: FilePage](sandbox: Sandbox, path: str, cursor: str, kind: type[Page]) -> Page:
    page = await sandbox.channel.call("list", {"path": path, "cursor": cursor, "detailed": kind is not FilePage}, kind)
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


async def write_for(
    sandbox: Sandbox, path: str, content: AsyncIterable[bytes], owner: str, mode: int | None, attributes: dict[str, str]
) -> None:
    """With root's rights. The file, and any directory that it needs, belong to the `owner`."""
    arguments = {"path": path, "mode": mode, "user": None, "give_to": owner, "attributes": attributes}
    await sandbox.channel.call("write", arguments, NoneType, body=content)


async def mkdir_for(sandbox: Sandbox, path: str, owner: str, mode: int = 0o755) -> None:
    """As `write_for`."""
    arguments = {"request": secrets.token_hex(8), "action": "mkdir", "path": path, "mode": mode, "user": None}
    await sandbox.channel.call("change", arguments | {"give_to": owner}, NoneType)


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


async def poll_watch(sandbox: Sandbox, id: str, cursor: int | None) -> WatchPage:
    """Without a cursor, those that no such call has had yet, at once."""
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
