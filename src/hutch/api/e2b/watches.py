"""Watches on directories. The id of one that is polled has its options, so the daemon keeps nothing."""

import base64
import contextlib
import posixpath
import re
import secrets
from collections.abc import AsyncGenerator

from ...models.errors import ConflictError, HutchError, InvalidError, NotFoundError
from ...models.records import FileEvent
from ...models.requests import OpenWatch
from ...sandboxes import files
from ...sandboxes.sandbox import Sandbox
from ..context import service
from .connect import Reply, server_stream, unary
from .files import SERVICE, entry, look, readable
from .routing import Message, Routes, checked
from .visit import Visit

routes = Routes()
# A file is replaced by way of one of these, which to a watcher is a write.
_DRAFT = re.compile(r"\.hutch-[0-9a-f]{16}")
_TYPES = {
    "created": "CREATE",
    "modified": "WRITE",
    "attributes": "CHMOD",
    "removed": "REMOVE",
    "moved_from": "RENAME",
    "moved_to": "CREATE",
}
_MOST_AT_ONCE = 10_000


class _Watch(Message):
    path: str = ""
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False  # None is refused.


class _Watcher(Message):
    watcher_id: str


@routes.on("POST", f"{SERVICE}WatchDir")
@server_stream(_Watch)
async def watch(visit: Visit, asked: _Watch) -> AsyncGenerator[Reply]:
    sandbox, id, cursor = visit.sandbox, await _open(visit, asked), 0

    async def close() -> None:
        with contextlib.suppress(HutchError):
            await files.close_watch(sandbox, id) if sandbox.machine else None

    try:
        yield {"start": {}}
        while not (page := await files.poll_watch(sandbox, id, cursor)).ended:
            events, cursor = await _translate(sandbox, asked, page.events), page.next_cursor
            for event in events:
                yield {"filesystem": event}
            if not events:
                yield {"keepalive": {}}
    finally:
        service(visit.request).background.start(close())


@routes.on("POST", f"{SERVICE}CreateWatcher")
@unary(_Watch)
async def create_watcher(visit: Visit, asked: _Watch) -> Reply:
    id = await _open(visit, asked)
    return {"watcherId": f"{id}.{base64.b64encode(asked.model_dump_json(by_alias=True).encode()).decode()}"}


@routes.on("POST", f"{SERVICE}GetWatcherEvents")
@unary(_Watcher)
async def take_events(visit: Visit, asked: _Watcher) -> Reply:
    id, options = _read_id(asked)
    events: list[FileEvent] = []
    while len(events) < _MOST_AT_ONCE and (more := (await files.poll_watch(visit.sandbox, id, None)).events):
        events += more
    return {"events": await _translate(visit.sandbox, options, events)}


@routes.on("POST", f"{SERVICE}RemoveWatcher")
@unary(_Watcher)
async def remove_watcher(visit: Visit, asked: _Watcher) -> Reply:
    await files.close_watch(visit.sandbox, _read_id(asked)[0])
    return {}


async def _open(visit: Visit, asked: _Watch) -> str:
    asked.path = await visit.resolve(asked.path)
    if (await files.stat(visit.sandbox, asked.path, follow=True)).type != "directory":
        raise InvalidError(f"{asked.path} is not a directory.")
    id = secrets.token_hex(8)
    await files.open_watch(visit.sandbox, id, OpenWatch(path=asked.path, recursive=asked.recursive))
    return id


def _read_id(asked: _Watcher) -> tuple[str, _Watch]:
    id, _, options = asked.watcher_id.partition(".")
    try:
        return id, checked(_Watch, base64.b64decode(options))
    except ValueError:
        raise NotFoundError(f"There is no watcher {asked.watcher_id!r:.80}.") from None


async def _translate(sandbox: Sandbox, watch: _Watch, events: list[FileEvent]) -> list[Reply]:
    translated: list[Reply] = []
    replacing = False
    for event in events:
        if event.type == "overflow":
            raise ConflictError("The directory changed faster than its events were read, and some have been lost.")
        kind = "WRITE" if replacing and event.type == "moved_to" else _TYPES[event.type]
        if replacing := bool(_DRAFT.fullmatch(posixpath.basename(event.path))):
            continue
        name = posixpath.relpath(posixpath.join("/", event.path), posixpath.join("/", watch.path))
        found = await look(sandbox, event.path) if watch.include_entry and kind not in ("REMOVE", "RENAME") else None
        translated.append(
            {"name": readable(name), "type": f"EVENT_TYPE_{kind}"} | ({"entry": entry(found)} if found else {})
        )
    return translated
