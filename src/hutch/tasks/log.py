"""A task's output and events, in one file that only grows.

A record is a CRC-32 of the rest, a head, a label and data. A cursor is the place of a record. Each record says how
far it has got in its source, such as a process, so the file alone tells where to go on from after a crash.
Beside it is a list of some of its cursors, by which to start near its end.
"""

import asyncio
import contextlib
import hashlib
import os
import struct
import time
import zlib
from array import array
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple, get_args

from ..host.durable import flush
from ..models.errors import InvalidError
from ..models.tasks import LogEntry, LogStream
from ..sandboxes.background import Background
from .news import News

_CHECK = struct.Struct("!I")
# Sizes of the data and the label, time, stream, attempt, source, and the source's offset after it.
_HEAD = struct.Struct("!IBdBHQQ")
_STREAMS: tuple[LogStream, ...] = get_args(LogStream)
_LARGEST, _BATCH, _MARK_EVERY = 64 << 20, 256 << 10, 32 << 10
_SYNC_GAP_SECONDS, _FULL_DISK_SECONDS = 0.02, 1.0


class Record(NamedTuple):
    entry: LogEntry
    source: int
    offset: int


def source_of(*names: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(names).encode(), digest_size=8).digest())


def encode(stream: LogStream, attempt: int, label: str, data: bytes, source: int = 0, offset: int = 0) -> bytes:
    rest = _HEAD.pack(len(data), len(label), time.time(), _STREAMS.index(stream), attempt, source, offset)
    rest += label.encode("ascii") + data
    return _CHECK.pack(zlib.crc32(rest)) + rest


class Log:
    """Readers see it up to `size`, which is what is on disk. `open` comes before any writing."""

    def __init__(self, path: Path, news: News, background: Background) -> None:
        self.path, self._news, self._background = path, news, background
        self._marks = path.with_suffix(".marks")
        self.offsets: dict[int, int] = {}
        self.size = self.written = 0
        with contextlib.suppress(FileNotFoundError):
            self.size = self.written = path.stat().st_size
        self._unwritten = bytearray()
        self._syncing: asyncio.Task[None] | None = None
        self._wanted = asyncio.Event()

    async def open(self, replay: Callable[[Record], None]) -> None:
        """Cuts off a record that a crash left unfinished."""

        def recover() -> int:
            end = 0
            for record in self._records(0, self.size):
                self.offsets[record.source], end = record.offset, record.entry.cursor
                replay(record)
            os.truncate(self.path, end)
            return end

        await self.flush()
        if self.size:
            self.size = self.written = await asyncio.to_thread(recover)

    def note(self, type: str, message: str, attempt: int = 0, once: bool = False) -> bool:
        """With `once`, not if the same has been said before. Returns whether it was said now."""
        source = source_of(type, message, attempt) if once else 0
        if new := not (once and source in self.offsets):
            self.add(encode("event", attempt, type, message.encode(errors="replace"), source), source, 0)
        return new

    def add(self, records: bytes, source: int, offset: int) -> None:
        """What a full disk does not take is kept in memory, so a writer of output awaits `drain` next."""
        self._unwritten += records
        self.offsets[source] = offset
        self._write()
        if not self._syncing:
            self._syncing = self._background.start(self._keep_syncing())

    @property
    def is_stuck(self) -> bool:
        return bool(self._unwritten)

    async def drain(self) -> None:
        await self._news.until(lambda: not self._unwritten)

    async def flush(self) -> None:
        target = self.written + len(self._unwritten)
        self._wanted.set()
        await self._news.until(lambda: self.size >= target)

    async def read(self, cursor: int) -> list[LogEntry]:
        """The next few. There are none at the end."""

        def some(end: int) -> list[LogEntry]:
            entries = []
            for record in self._records(cursor, end):
                entries.append(record.entry)
                if record.entry.cursor - cursor > _BATCH:
                    break
            return entries

        return await asyncio.to_thread(some, self.size) if cursor < self.size else []

    async def check(self, cursor: int) -> None:
        if cursor not in (0, self.size) and not await self.read(cursor):
            raise InvalidError(f"{cursor} is not a cursor of this task's log.")

    async def cursor_near_end(self, size: int) -> int:
        """One that leaves at least `size` bytes to read, and seldom much more."""
        marks = array("Q")
        with contextlib.suppress(FileNotFoundError, ValueError):
            marks.frombytes(await asyncio.to_thread(self._marks.read_bytes))
        for mark in sorted((each for each in marks if each <= self.size - size), reverse=True)[:8]:
            if await self.read(mark):  # Or it is from before a crash cut the log short.
                return mark
        return 0

    def _records(self, start: int, end: int) -> Iterator[Record]:
        """Up to the first that is not whole."""
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(start)
            while file.tell() < end and len(head := file.read(size := _CHECK.size + _HEAD.size)) == size:
                length, label, at, stream, attempt, source, offset = _HEAD.unpack_from(head, _CHECK.size)
                rest = file.read(label + min(length, _LARGEST))
                if (zlib.crc32(rest, zlib.crc32(head[_CHECK.size :])),) != _CHECK.unpack_from(head):
                    return
                when, name = datetime.fromtimestamp(at, UTC), rest[:label].decode()
                entry = LogEntry(file.tell(), when, _STREAMS[stream], attempt or None, name, rest[label:])
                yield Record(entry, source, offset)

    def _write(self) -> None:
        with contextlib.suppress(OSError), open(self.path, "ab", buffering=0) as file:
            if file.tell() != self.written:  # The last write was cut short.
                file.truncate(self.written)
            if file.write(self._unwritten) == len(self._unwritten):
                before, self.written = self.written, self.written + len(self._unwritten)
                self._unwritten.clear()
                if before // _MARK_EVERY != self.written // _MARK_EVERY:
                    with self._marks.open("ab") as marks:
                        array("Q", [before]).tofile(marks)

    async def _keep_syncing(self) -> None:
        def sync(new: bool) -> None:
            for path in (self.path, self.path.parent, self.path.parent.parent)[: 3 if new else 1]:
                flush(path)

        try:
            while self._unwritten or self.size < self.written:
                if self._unwritten:
                    self._write()
                self._wanted.clear()
                written = self.written
                try:
                    await asyncio.to_thread(sync, not self.size)
                    self.size = written
                except OSError:
                    await asyncio.sleep(_FULL_DISK_SECONDS)
                self._news.tell()
                if self._unwritten:
                    await asyncio.sleep(_FULL_DISK_SECONDS)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._wanted.wait(), _SYNC_GAP_SECONDS)
        finally:
            self._syncing = None
