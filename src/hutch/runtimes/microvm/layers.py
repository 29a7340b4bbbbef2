"""A layer is a file with some ranges of another, larger one: a guest's memory or its disk.

It lists its ranges rather than leave holes between them, as a copy or a backup may turn zeros into holes and back. The
list is a header and then a start and a length for each. Their bytes follow in order, from the next whole block.
"""

import os
import struct
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...host import kernel
from ...host.disks import extents
from ...models.errors import HostError

# A start and an end.
Range = tuple[int, int]
_MAGIC = b"hutch-1\n"
# The size of the whole, and the number of ranges.
_HEADER, _RANGE = struct.Struct("<8sQQ"), struct.Struct("<QQ")
_BLOCK, _CHUNK = 4096, 1 << 20
_MOST_RANGES = 1 << 16


def write(layer: Path, source: int, size: int, ranges: Iterable[Range], base: int = 0) -> None:
    """The whole, of that `size`, starts at `base` in `source`."""
    ranges = [(start, min(end, size)) for start, end in ranges if start < size]
    listing = _HEADER.pack(_MAGIC, size, len(ranges)) + b"".join(_RANGE.pack(s, e - s) for s, e in ranges)
    with layer.open("wb", buffering=0) as file:
        _write_all(file.fileno(), listing + bytes(-len(listing) % _BLOCK), 0)
        place = os.fstat(file.fileno()).st_size
        for start, end in ranges:
            _copy(source, base + start, file.fileno(), place, end - start)
            place += end - start


def of_sparse_file(layer: Path, source: int, size: int) -> None:
    """With its smallest holes, or a guest could make the list as long as it liked."""
    write(layer, source, size, joined(extents(source), size // _MOST_RANGES))


def stack(layers: Sequence[Path], whole: int) -> None:
    """Writes each over those before it."""
    for layer in layers:
        size, ranges, place = _listing(layer)
        os.ftruncate(whole, size)
        with layer.open("rb") as file:
            for start, end in ranges:
                _copy(file.fileno(), place, whole, start, end - start)
                place += end - start


def covered(layers: Sequence[Path]) -> list[Range]:
    return joined(sorted(each for layer in layers for each in _listing(layer)[1]))


def joined(ranges: Iterable[Range], gap: int = 0) -> list[Range]:
    """Those that are no further apart than `gap` become one. They must be in order."""
    result: list[Range] = []
    for start, end in ranges:
        if result and start <= result[-1][1] + gap:
            result[-1] = result[-1][0], max(end, result[-1][1])
        else:
            result.append((start, end))
    return result


def _listing(layer: Path) -> tuple[int, list[Range], int]:
    """The size of the whole, the ranges, and where their bytes start."""
    with layer.open("rb") as file:
        _, size, count = _HEADER.unpack(file.read(_HEADER.size))
        ranges = [(start, start + length) for start, length in _RANGE.iter_unpack(file.read(count * _RANGE.size))]
        return size, ranges, file.tell() + -file.tell() % _BLOCK


def _copy(source: int, start: int, destination: int, at: int, length: int) -> None:
    """Within XFS or Btrfs the two then share their blocks."""
    together = os.fstat(source).st_dev == os.fstat(destination).st_dev
    while length:
        if together:
            done = kernel.copy_file_range(source, destination, length, start, at)
        else:
            done = _write_all(destination, os.pread(source, min(length, _CHUNK), start), at)
        if not done:
            raise HostError("a file of the guest's ended early")
        start, at, length = start + done, at + done, length - done


def _write_all(fd: int, data: bytes, at: int) -> int:
    done = 0
    while done < len(data):
        done += os.pwrite(fd, data[done:], at + done)
    return done
