"""Retained output. Writers never wait: what outgrows memory goes to disk, and what outgrows that is dropped."""

import contextlib
import marshal
import os
from bisect import bisect_right
from collections.abc import Callable
from itertools import count

from .framing import CHUNK

Piece = tuple[int, int, bytes]  # offset, frame kind, data
_PIECE_OVERHEAD = 160


class _Segment:
    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self.weight = 0
        self.pieces: list[Piece] = []
        self.file = ""


class Output:
    """One process's stdout and stderr, interleaved as they arrived and numbered by a single byte offset."""

    def __init__(self, spool: "Spool") -> None:
        self._spool = spool
        self.end = 0
        self.delivered = False
        # The first `spilled` segments are on disk and the rest in memory.
        self.segments: list[_Segment] = []
        self.spilled = 0
        self.in_memory = self.on_disk = 0

    def append(self, kind: int, data: bytes) -> None:
        if len(self.segments) == self.spilled or self.segments[-1].weight >= CHUNK:
            self.segments.append(_Segment(self.end))
        segment = self.segments[-1]
        segment.pieces.append((self.end, int(kind), data))
        self.end = segment.end = self.end + len(data)
        segment.weight += len(data) + _PIECE_OVERHEAD
        self._spool.grew(self, len(data) + _PIECE_OVERHEAD)

    def read(self, offset: int) -> list[Piece]:
        """The next retained pieces, about a megabyte at most. They start after `offset` if there is a gap."""
        index = bisect_right(self.segments, offset, key=lambda segment: segment.end)
        if index == len(self.segments):
            return []
        segment = self.segments[index]
        pieces = segment.pieces or self._spool.load(segment)
        pieces = pieces[bisect_right(pieces, offset, key=lambda piece: piece[0] + len(piece[2])) :]
        start, kind, data = pieces[0]
        if start < offset:
            pieces[0] = (offset, kind, data[offset - start :])
        return pieces


class Spool:
    """The memory and disk that all outputs share."""

    def __init__(self, directory: int, memory_budget: int = 1 << 20, disk_budget: int = 0) -> None:
        self._directory = directory
        self.memory_budget, self.disk_budget = memory_budget, disk_budget
        self._in_memory = self._on_disk = 0
        self._outputs: dict[Output, None] = {}
        self._names = count()

    def grew(self, output: Output, weight: int) -> None:
        self._outputs[output] = None
        output.in_memory += weight
        self._in_memory += weight
        while self._in_memory > self.memory_budget:
            self._spill(self._victim(lambda output: output.in_memory))
        while self._on_disk > self.disk_budget:
            self._drop(self._victim(lambda output: output.on_disk))

    def load(self, segment: _Segment) -> list[Piece]:
        with open(os.open(segment.file, os.O_RDONLY, dir_fd=self._directory), "rb", buffering=0) as file:
            pieces: list[Piece] = marshal.loads(file.read())
        return pieces

    def release(self, output: Output) -> None:
        while output.spilled:
            self._drop(output)
        self._in_memory -= output.in_memory
        output.in_memory = 0
        output.segments.clear()
        self._outputs.pop(output, None)

    def _victim(self, held: Callable[[Output], int]) -> Output:
        """Output that a reader has seen to its end gives way first, then the largest: never a quiet log."""
        return max((o for o in self._outputs if held(o)), key=lambda o: (o.delivered, held(o)))

    def _spill(self, output: Output) -> None:
        segment = output.segments[output.spilled]
        output.in_memory -= segment.weight
        self._in_memory -= segment.weight
        segment.file = f"output-{next(self._names)}"
        try:
            with open(os.open(segment.file, os.O_WRONLY | os.O_CREAT, 0o600, dir_fd=self._directory), "wb") as file:
                file.write(marshal.dumps(segment.pieces))
        except OSError:  # The disk is full: readers will see a gap.
            self._unlink(output.segments.pop(output.spilled))
            return
        segment.pieces = []
        output.spilled += 1
        output.on_disk += segment.weight
        self._on_disk += segment.weight

    def _drop(self, output: Output) -> None:
        segment = output.segments.pop(0)
        output.spilled -= 1
        output.on_disk -= segment.weight
        self._on_disk -= segment.weight
        self._unlink(segment)

    def _unlink(self, segment: _Segment) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(segment.file, dir_fd=self._directory)
