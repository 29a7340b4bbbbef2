"""Finds the pages of a QEMU guest that have changed since its last save.

QEMU has no such thing. But in a private mapping of a file, the host's kernel knows which pages have been written since
the start, and a hash of each tells which of those are as they were last time.
"""

import contextlib
import os
import re
from array import array
from collections.abc import Iterator
from pathlib import Path

import xxhash

from ...models.errors import HostError
from ..microvm.layers import Range, joined

_PAGE, _AT_ONCE = 4096, 1 << 20
# The top byte of a page's entry in /proc/PID/pagemap.
_PRESENT, _SWAPPED, _OF_THE_FILE = 0x80, 0x40, 0x20
_WRITTEN = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & _OF_THE_FILE for top in range(256))


class Pages:
    """After a restart of the daemon it has no hashes, and so gives more pages than it has to."""

    def __init__(self, pid: int, size: int) -> None:
        self._pid, self._count = pid, size // _PAGE
        self._hashes = array("Q")

    @contextlib.contextmanager
    def changes(self, inode: int) -> Iterator[tuple[int, int, list[Range]]]:
        """A descriptor, where the memory starts in it, and the ranges. They count as saved if the block succeeds."""
        base = self._base(inode)
        hashes = array("Q", self._hashes or bytes(8 * self._count))
        with open(f"/proc/{self._pid}/mem", "rb", buffering=0) as source:
            changed = []
            for first, last in self._written(base):
                for start in range(first, last, _AT_ONCE):
                    data = memoryview(os.pread(source.fileno(), min(last - start, _AT_ONCE), base + start))
                    for at in range(0, len(data), _PAGE):
                        if hashes[page := (start + at) // _PAGE] != (
                            now := xxhash.xxh3_64_intdigest(data[at:][:_PAGE])
                        ):
                            hashes[page] = now
                            changed.append((start + at, start + at + _PAGE))
            self._hashes = array("Q")  # A layer may be added though the block fails.
            yield source.fileno(), base, joined(changed)
        self._hashes = hashes

    def _base(self, inode: int) -> int:
        for line in Path(f"/proc/{self._pid}/maps").read_bytes().splitlines():
            addresses, _, offset, _, number, *_ = line.split()
            if int(number) == inode and not int(offset, 16):
                return int(addresses.partition(b"-")[0], 16)
        raise HostError("QEMU no longer has its guest's memory")

    def _written(self, base: int) -> list[Range]:
        with open(f"/proc/{self._pid}/pagemap", "rb") as entries:
            entries.seek(8 * (base // _PAGE))
            written = entries.read(8 * self._count)[7::8].translate(_WRITTEN)
        if len(written) != self._count:
            raise HostError("QEMU has exited")
        return [(run.start() * _PAGE, run.end() * _PAGE) for run in re.finditer(rb"\x01+", written)]
