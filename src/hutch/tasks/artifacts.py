"""What has been collected. No name from a guest becomes a path: files lie end to end in a pack, beside an index.

The index has a line of JSON when a file begins and another when it ends, so an interrupted one can go on.
"""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from ..guest.framing import CHUNK
from ..host.durable import flush
from ..models.tasks import Artifact

_FLUSH_EVERY = 256 << 20


@dataclass
class Stored:
    """`version` is that of the guest's file. `sha256` is empty until it has ended."""

    path: str
    start: int
    mode: int
    version: str = ""
    size: int = 0
    sha256: str = ""
    error: str | None = None

    def describe(self) -> Artifact:
        return Artifact(self.path, self.size, self.sha256, self.mode, self.error)


@dataclass(frozen=True)
class Pack:
    path: Path

    @property
    def index(self) -> Path:
        return self.path.with_suffix(".index")

    def entries(self) -> dict[str, Stored]:
        """The last word on each file, in order, without any that a power cut has left unbacked."""
        found: dict[str, Stored] = {}
        with contextlib.suppress(FileNotFoundError), self.index.open("rb") as lines:
            size = self.path.stat().st_size
            for line in lines:
                with contextlib.suppress(ValueError):
                    if (entry := Stored(**json.loads(line))).start + entry.size <= size:
                        _put_last(found, entry)
        return found

    def ended(self) -> dict[str, Stored]:
        try:
            status = self.index.stat()
        except FileNotFoundError:
            return {}
        return _ended(self, status.st_size, status.st_mtime_ns)

    async def read(self, entry: Stored, offset: int = 0) -> AsyncGenerator[bytes]:
        with self.path.open("rb", buffering=0) as file:
            pieces = _pieces(file, entry.start + offset, entry.size - offset)
            while data := await asyncio.to_thread(next, pieces, b""):
                yield data

    def export(self, name: str, destination: Path) -> None:
        """It blocks."""
        entry = self.ended()[name]
        with self.path.open("rb") as file, destination.open("wb") as copy:
            copy.writelines(_pieces(file, entry.start, entry.size))
        flush(destination)

    def remove(self) -> None:
        self.index.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


class Packer:
    """Adds to a pack, one file at a time. It blocks."""

    def __init__(self, pack: Pack) -> None:
        self._pack, self.entries = pack, pack.entries()
        self._file, self._index = pack.path.open("a+b", buffering=0), pack.index.open("ab", buffering=0)
        self._digest, self._unflushed = hashlib.sha256(), 0

    @property
    def size(self) -> int:
        return self._file.seek(0, 2)

    def resume(self, path: str) -> Stored | None:
        """The part of it that is here, if that is the last thing in the pack."""
        entry = self.entries.get(path)
        if not entry or not entry.version or next(reversed(self.entries)) != path:
            return None
        entry.size, entry.sha256, entry.error, self._digest = self.size - entry.start, "", None, hashlib.sha256()
        for data in _pieces(self._file, entry.start, entry.size):
            self._digest.update(data)
        return entry

    def begin(self, path: str, mode: int, version: str) -> Stored:
        self._digest = hashlib.sha256()
        return self._record(Stored(path, self.size, mode, version))

    def add(self, entry: Stored, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            written = self._file.write(rest)
            self._digest.update(rest[:written])
            entry.size, rest = entry.size + written, rest[written:]
        self._unflushed += len(data)
        if self._unflushed > _FLUSH_EVERY:  # Or the last flush would have it all to do.
            self._unflushed = 0
            flush(self._pack.path)

    def end(self, entry: Stored, error: str | None = None) -> None:
        entry.sha256, entry.error = self._digest.hexdigest(), error
        self._record(entry)

    def close(self) -> None:
        with self._file, self._index:
            for path in (self._pack.path, self._pack.index, self._pack.path.parent):
                flush(path)

    def _record(self, entry: Stored) -> Stored:
        _put_last(self.entries, entry)
        # The line break comes first, so that a line which was cut short spoils no other.
        line = memoryview(b"\n" + json.dumps(vars(entry)).encode())
        while line:
            line = line[self._index.write(line) :]
        return entry


def packs_of(directory: Path, attempt: int) -> tuple[Pack, Pack]:
    """That of its patch, and that of its other files."""
    return Pack(directory / f"patch-{attempt}.pack"), Pack(directory / f"files-{attempt}.pack")


@lru_cache(2)
def _ended(pack: Pack, *version: int) -> dict[str, Stored]:
    """Kept, or downloading each of a pack's files would read its whole index as often."""
    return {path: entry for path, entry in pack.entries().items() if entry.sha256}


def _put_last(entries: dict[str, Stored], entry: Stored) -> None:
    entries.pop(entry.path, None)
    entries[entry.path] = entry


def _pieces(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    file.seek(start)
    while size > 0 and (data := file.read(min(size, CHUNK))):
        size -= len(data)
        yield data
