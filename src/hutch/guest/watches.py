"""Watches on files and directories. Events are numbered, so a reader that reconnects misses none."""

from __future__ import annotations

import contextlib
import os
import struct
import threading
from collections import deque
from collections.abc import Callable
from itertools import islice

from . import libc
from .framing import BEAT_SECONDS
from .reactor import Reactor
from .refusal import Refusal

TYPE_CHECKING = False  # As in `typing`, which would slow every boot.
if TYPE_CHECKING:
    from typing import Any

MAX_WATCHES = 64
KEPT_EVENTS = 10_000
_PAGE = 100
_ABANDONED_SECONDS = 600.0

_EVENT = struct.Struct("iIII")
_MOVED_FROM, _MOVED_TO, _CREATE, _DELETE_SELF = 0x40, 0x80, 0x100, 0x400
_OVERFLOW, _IGNORED, _IS_DIRECTORY = 0x4000, 0x8000, 0x4000_0000
_TYPES = {
    0x2: "modified",
    0x4: "attributes",
    _MOVED_FROM: "moved_from",
    _MOVED_TO: "moved_to",
    _CREATE: "created",
    0x200: "removed",
    _DELETE_SELF: "removed",
}


class Watch:
    def __init__(self, path: str, recursive: bool, reactor: Reactor) -> None:
        os.stat(path)
        path = os.path.normpath(path)
        # A file is watched through its directory, so that the watch outlives a replacement of the file.
        self._only = None if os.path.isdir(path) else path
        self._root = os.path.dirname(path) if self._only else path
        self._recursive = recursive and not self._only
        self._directories: dict[int, str] = {}
        self._events: deque[dict[str, str]] = deque(maxlen=KEPT_EVENTS)
        self._count = self._taken = 0
        self._ended = False
        self._arrived = threading.Condition(reactor.lock)
        self.fd = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        try:
            self._add(self._root)
            self._add_below(self._root, announce=False)
        except OSError:
            os.close(self.fd)
            raise

    def poll(self, cursor: int | None) -> dict[str, object]:
        """The events from number `cursor` on, waiting a while for the first. None stands for the first that no such
        call has had, and does not wait."""
        if cursor is not None:
            return self._page(cursor, BEAT_SECONDS)
        with self._arrived:
            self.collect()
            page = self._page(self._taken, 0)
            self._taken = page["next_cursor"]
            return page

    def _page(self, cursor: int, seconds: float) -> dict[str, Any]:
        if cursor > self._count:
            raise Refusal("invalid", f"Cursor {cursor} is past the last event ({self._count}).")
        with self._arrived:
            self._arrived.wait_for(lambda: self._count > cursor or self._ended, seconds)
            first = self._count - len(self._events)
            if cursor < first:
                return {"events": [{"type": "overflow", "path": self._root}], "next_cursor": first, "ended": False}
            events = list(islice(self._events, cursor - first, cursor - first + _PAGE))
            return {"events": events, "next_cursor": cursor + len(events), "ended": self._ended and not events}

    def collect(self) -> None:
        try:
            data = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return
        position = 0
        while position < len(data):
            descriptor, mask, _, length = _EVENT.unpack_from(data, position)
            position += _EVENT.size + length
            self._handle(descriptor, mask, os.fsdecode(data[position - length : position].rstrip(b"\0")))
        self._arrived.notify_all()

    def _handle(self, descriptor: int, mask: int, name: str) -> None:
        if mask & _OVERFLOW:
            self._emit("overflow", self._root)
        if mask & _IGNORED:
            self._directories.pop(descriptor, None)
        directory = self._directories.get(descriptor)
        # An event about a subdirectory itself also reaches its parent, with the name.
        if directory is None or (not name and directory != self._root):
            return
        path = os.path.join(directory, name) if name else directory
        self._ended |= bool(mask & _DELETE_SELF)
        if self._only not in (None, path):
            return
        for bit, kind in _TYPES.items():
            if mask & bit:
                self._emit(kind, path)
        if self._recursive and mask & _IS_DIRECTORY:
            if mask & _MOVED_FROM:
                self._directories = {d: p for d, p in self._directories.items() if not (p + "/").startswith(path + "/")}
            elif mask & (_CREATE | _MOVED_TO):
                with contextlib.suppress(OSError):
                    self._add(path)
                    self._add_below(path, announce=bool(mask & _CREATE))

    def _add(self, directory: str) -> None:
        self._directories[libc.call("inotify_add_watch", self.fd, directory, sum(_TYPES))] = directory

    def _add_below(self, top: str, announce: bool) -> None:
        """`announce` reports what appeared in a new directory before it was watched."""
        for parent, directories, names in os.walk(top) if self._recursive else []:
            for name in directories:
                with contextlib.suppress(OSError):
                    if not os.path.islink(path := os.path.join(parent, name)):
                        self._add(path)
            for name in directories + names if announce else []:
                self._emit("created", os.path.join(parent, name))

    def _emit(self, kind: str, path: str) -> None:
        self._events.append({"type": kind, "path": path})
        self._count += 1


class Watches:
    def __init__(self, reactor: Reactor) -> None:
        self._reactor = reactor
        self._open: dict[str, tuple[Watch, Callable[[], None]]] = {}

    def open(self, id: str, path: str, recursive: bool) -> None:
        if len(self._open) >= MAX_WATCHES and id not in self._open:
            raise Refusal("conflict", f"The sandbox already has {MAX_WATCHES} watches; close one.")
        watch = Watch(path, recursive, self._reactor)  # Without the lock, since it may walk a large tree.
        with self._reactor.lock:
            if id in self._open:
                os.close(watch.fd)
                return
            self._open[id] = watch, lambda: self.close(id)
            self._reactor.watch(watch.fd, watch.collect)
            self._renew(id)

    def poll(self, id: str, cursor: int | None) -> dict[str, object]:
        with self._reactor.lock:
            if id not in self._open:
                raise Refusal("not_found", f"Watch {id!r} is closed; a watch that is not read ends after 10 m.")
            watch = self._renew(id)
        return watch.poll(cursor)

    def close(self, id: str) -> None:
        with self._reactor.lock:
            if id in self._open:
                watch, expiry = self._open.pop(id)
                self._reactor.cancel(expiry)
                self._reactor.close(watch.fd)

    def _renew(self, id: str) -> Watch:
        watch, expiry = self._open[id]
        self._reactor.schedule(expiry, _ABANDONED_SECONDS)
        return watch
