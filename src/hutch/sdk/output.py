"""A process's output, as it streams and as a whole."""

import codecs
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ..guest.framing import OFFSET, Kind
from ..models.records import ProcessInfo

MAX_OUTPUT = 64 << 20


@dataclass
class Chunk:
    """`offset` counts both streams together. `missed` is how many bytes before it are no longer retained."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    offset: int
    missed: int = 0
    _started: bytes = field(default=b"", repr=False, compare=False)

    @property
    def text(self) -> str:
        """A character that is split across chunks comes whole, in the chunk that completes it."""
        return codecs.utf_8_decode(self._started + self.data, "replace", False)[0]


def unfinished_character(started: bytes, data: bytes) -> bytes:
    tail = (started + data[-3:])[-3:]
    return tail[codecs.utf_8_decode(tail, "replace", False)[1] :]


class Cursor:
    """A reader's place in the output."""

    def __init__(self, offset: int) -> None:
        self.offset = offset
        self._unfinished = {Kind.STDOUT: b"", Kind.STDERR: b""}

    def advance(self, kind: Kind, payload: bytes) -> Chunk:
        (start,), data = OFFSET.unpack_from(payload), payload[OFFSET.size :]
        if missed := max(start - self.offset, 0):
            self._unfinished = dict.fromkeys(self._unfinished, b"")
        chunk = Chunk("stdout" if kind == Kind.STDOUT else "stderr", data, start, missed, self._unfinished[kind])
        self._unfinished[kind] = unfinished_character(self._unfinished[kind], data)
        self.offset = start + len(data)
        return chunk


@dataclass
class Result:
    """`exit_code` is 128 plus `signal` if a signal ended it. `truncated` says that some output is missing here."""

    id: str
    exit_code: int
    stdout_bytes: bytes
    stderr_bytes: bytes
    signal: int | None
    timed_out: bool
    oom_killed: bool
    truncated: bool

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")


class Collector:
    """Keeps the first `limit` bytes of each stream."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._streams = {"stdout": bytearray(), "stderr": bytearray()}
        self._truncated = False

    def add(self, chunk: Chunk) -> None:
        kept = self._streams[chunk.stream]
        room = self._limit - len(kept)
        kept += chunk.data[:room]
        self._truncated |= bool(chunk.missed) or len(chunk.data) > room

    def result(self, info: ProcessInfo) -> Result:
        assert info.exit_code is not None
        stdout, stderr = map(bytes, self._streams.values())
        return Result(
            info.id, info.exit_code, stdout, stderr, info.signal, info.timed_out, info.oom_killed, self._truncated
        )
