"""Reads and extends uncompressed EROFS files.

Contents are appended as they come, and the inodes and directories after them. So an image can be added to without
being written again, and what it no longer uses becomes a hole. The layout is that of Linux's fs/erofs/erofs_fs.h.
"""

import ctypes
import os
import stat
import struct
import time
from bisect import bisect_right, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from pathlib import Path

from ...guest.framing import CHUNK
from ...guest.tree import MAX_ENTRIES
from ...host import kernel
from ...host.disks import extents
from ...models.errors import BuildError, DamagedError
from .tree import LONGEST_NAME, Node, descendants, new_directory

_BLOCK_BITS = 12
_BLOCK = 1 << _BLOCK_BITS
_MAGIC, _SUPERBLOCK_AT = 0xE0F5E1E2, 1024
# Magic, block size, root, inodes, build time and its nanoseconds, blocks, first block of inodes, UUID.
_SUPERBLOCK = struct.Struct("<I8xBxHQQIII4x16s64x")
# Format, xattrs, mode, links, size, first block, number, owner, group.
_COMPACT = struct.Struct("<HHHHI4xIIHH4x")
# Format, xattrs, mode, size, first block, number, owner, group, time and its nanoseconds, links.
_EXTENDED = struct.Struct("<HHH2xQIIIIqII16x")
# Inode, where its name starts, type.
_DIRENT = struct.Struct("<QHBx")
_TYPES = {stat.S_IFREG: 1, stat.S_IFDIR: 2, stat.S_IFLNK: 7}
_IS_EXTENDED, _TAIL_IS_INLINE, _SLOT = 1, 4, 32
_PUNCH_HOLE_KEEP_SIZE = 3
_WHITEOUT, _CHARACTER_DEVICE = Node(stat.S_IFCHR), 3
_ZEROS = bytes(CHUNK)


class Erofs:
    def __init__(self, path: Path, writable: bool = False, only: bytes | None = None) -> None:
        """A missing file that is `writable` starts empty. With `only`, the root has no other child."""
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY, 0o644)
        self._end = max(_blocks(os.fstat(self._fd).st_size), 1)
        try:
            self.root = self._read_tree(only) if self._end > 1 or not writable else new_directory()
        except struct.error:
            raise DamagedError(f"{path} is damaged.") from None

    @classmethod
    def copy(cls, original: Path, path: Path) -> Erofs:
        with original.open("rb") as source, path.open("xb") as copy:
            copy.truncate(os.fstat(source.fileno()).st_size)
            for start, end in extents(source.fileno()):
                _copy_range(source.fileno(), start, copy.fileno(), start, end - start)
        return cls(path, writable=True)

    @property
    def size(self) -> int:
        return self._end * _BLOCK

    def content(self, node: Node) -> Iterator[bytes]:
        for offset in range(0, node.size, CHUNK):
            yield os.pread(self._fd, min(CHUNK, node.size - offset), node.block * _BLOCK + offset)

    def store(self, node: Node, content: Iterable[bytes]) -> Node:
        node.block, node.size = self._end, 0
        for data in content:
            if data != _ZEROS:
                self._write(data, node.block * _BLOCK + node.size)
            node.size += len(data)
        self._end += _blocks(node.size)
        if node.size and data == _ZEROS:  # Or it could not be read back before more is written.
            self._resize()
        return node

    def take(self, source: Erofs, node: Node) -> Node:
        """A copy of another image's node, without its children."""
        copy = Node(node.mode, node.uid, node.gid, node.modified, target=node.target)
        if node.is_file:
            copy.block, copy.size = self._end, node.size
            _copy_range(source._fd, node.block * _BLOCK, self._fd, copy.block * _BLOCK, node.size)
            self._end += _blocks(node.size)
        return copy

    def finish(self) -> None:
        """Writes the tree as it now stands."""
        for parent, name, node in descendants(self.root):
            if stat.S_IFMT(node.mode) not in _TYPES:
                del parent.children[name]
        parents, links = {self.root: self.root, _WHITEOUT: self.root}, Counter({self.root: 2, _WHITEOUT: 1})
        for count, (parent, _, node) in enumerate(descendants(self.root)):
            if count >= MAX_ENTRIES:
                raise BuildError(f"The image has more than {MAX_ENTRIES} entries.")
            parents[node] = parent
            links[node] += 1 + node.is_directory
            links[parent] += node.is_directory
        # The first slots stay free, since readers skip an entry whose inode is 0.
        numbers = {node: (index + 1) * _EXTENDED.size // _SLOT for index, node in enumerate(parents)}
        index_start = self._end
        table = bytearray(_EXTENDED.size)
        for node, number in numbers.items():
            if node.is_directory:
                self.store(node, _directory_blocks({b".": node, b"..": parents[node]} | node.children, numbers))
            elif node.target:
                self.store(node, [node.target])
            place = node.size, node.block if node.size else 0, number
            times = divmod(node.modified, 10**9)
            table += _EXTENDED.pack(_IS_EXTENDED, 0, node.mode, *place, node.uid, node.gid, *times, links[node])
        inodes = self.store(Node(0), [bytes(table)])
        self._resize()
        fields = _BLOCK_BITS, numbers[self.root], len(numbers), int(time.time()), 0, self._end, inodes.block
        self._write((bytes(_SUPERBLOCK_AT) + _SUPERBLOCK.pack(_MAGIC, *fields, os.urandom(16))).ljust(_BLOCK, b"\0"), 0)
        used = sorted((n.block, n.block + _blocks(n.size)) for n in numbers if n.is_file and n.size)
        self._free_gaps([(0, 1), *used, (index_start, self._end)])

    def _resize(self) -> None:
        os.ftruncate(self._fd, self.size)

    def _free_gaps(self, used: list[tuple[int, int]]) -> None:
        fallocate = ctypes.CDLL(None).fallocate
        fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]
        for (_, start), (end, _) in pairwise(used):
            if start < end:  # A file system that cannot punch holes only wastes the space.
                fallocate(self._fd, _PUNCH_HOLE_KEEP_SIZE, start * _BLOCK, (end - start) * _BLOCK)

    def _write(self, data: bytes, offset: int) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.pwrite(self._fd, rest, offset + len(data) - len(rest)) :]

    def _read_tree(self, only: bytes | None) -> Node:
        magic, _, root, _, seconds, nanoseconds, _, table, _ = _SUPERBLOCK.unpack(
            os.pread(self._fd, _SUPERBLOCK.size, _SUPERBLOCK_AT)
        )
        if magic != _MAGIC:
            raise struct.error
        nodes: dict[int, Node] = {}
        pending: list[tuple[Node, bytes]] = []

        def read(number: int) -> Node:
            raw = os.pread(self._fd, _EXTENDED.size, at := table * _BLOCK + number * _SLOT)
            if raw[0] & _IS_EXTENDED:
                layout, _, mode, size, block, _, uid, gid, whole, part, _ = _EXTENDED.unpack(raw)
            else:
                layout, _, mode, _, size, block, _, uid, gid = _COMPACT.unpack_from(raw)
                whole, part = seconds, nanoseconds
            nodes[number] = node = Node(mode, uid, gid, whole * 10**9 + part, size, block)
            if not node.is_file:
                tail = size % _BLOCK if layout & _TAIL_IS_INLINE else 0
                data = os.pread(self._fd, size - tail, block * _BLOCK) if size > tail else b""
                data += os.pread(self._fd, tail, at + (_EXTENDED if layout & _IS_EXTENDED else _COMPACT).size)
                if node.is_directory:
                    pending.append((node, data))
                else:
                    node.target = data
            return node

        top = read(root)
        while pending:
            parent, data = pending.pop()
            for name, number, kind in _directory_entries(data):
                if (
                    kind in _TYPES.values()
                    and name not in (b".", b"..")
                    and (parent is not top or only in (None, name))
                ):
                    parent.children[name] = nodes.get(number) or read(number)
        return top


class Outline(Erofs):
    """An image that is changed in memory alone, to find out whether it could be."""

    def _write(self, data: bytes, offset: int) -> None:
        pass

    def _resize(self) -> None:
        pass

    def _free_gaps(self, used: list[tuple[int, int]]) -> None:
        pass


def _directory_blocks(entries: dict[bytes, Node], numbers: dict[Node, int]) -> Iterator[bytes]:
    pending = sorted(entries)
    done = 0
    while done < len(pending):
        names = _next_block(pending[done : done + _BLOCK // _DIRENT.size])
        done += sum(name in entries for name in names)
        headers, offset = [], len(names) * _DIRENT.size
        for name in names:
            node = entries.get(name, _WHITEOUT)
            headers.append(_DIRENT.pack(numbers[node], offset, _TYPES.get(stat.S_IFMT(node.mode), _CHARACTER_DEVICE)))
            offset += len(name)
        yield b"".join(headers + names).ljust(_BLOCK if done < len(pending) else 0, b"\0")


def _next_block(names: list[bytes]) -> list[bytes]:
    """gVisor refuses a block whose last name and padding are together longer than a name may be.

    Such a block is filled out with the names of whiteouts, which no overlay shows, and which sort between two others.
    """
    ends = list(accumulate(_DIRENT.size + len(name) for name in names))
    most = bisect_right(ends, _BLOCK)
    if most == len(names) or len(names[most - 1]) + _BLOCK - ends[most - 1] <= LONGEST_NAME:
        return names[:most]
    for count in range(most, 0, -1):
        block, room = names[:count], _BLOCK - ends[count - 1]
        stem = min((_stem(*pair) for pair in pairwise(names[: count + 1])), key=len)
        while (size := min(room - _DIRENT.size, LONGEST_NAME)) > len(stem) + 1:
            insort(block, stem.ljust(size - 1, b"\xff") + bytes([255 - len(block) + count]))
            room -= _DIRENT.size + size
        if len(block[-1]) + room <= LONGEST_NAME:
            return block
    return names[:most]


def _stem(name: bytes, following: bytes) -> bytes:
    """The least of `name` that sets it apart. Followed by high bytes, it sorts between the two."""
    differences = (index for index, (one, other) in enumerate(zip(name, following, strict=False)) if one != other)
    return (name.ljust(_BLOCK, b"\0"))[: next(differences, _BLOCK) + 1]


def _directory_entries(data: bytes) -> Iterator[tuple[bytes, int, int]]:
    for start in range(0, len(data), _BLOCK):
        block = data[start : start + _BLOCK]
        headers = list(_DIRENT.iter_unpack(block[: _DIRENT.unpack_from(block)[1]]))
        for (number, offset, kind), end in zip(headers, [*(h[1] for h in headers[1:]), _BLOCK], strict=True):
            yield block[offset:end].partition(b"\0")[0], number, kind


def _blocks(size: int) -> int:
    return -(-size // _BLOCK)


def _copy_range(source: int, start: int, destination: int, at: int, size: int) -> None:
    """Shares the blocks, on a file system that can."""
    done = 0
    while done < size:
        if not (count := kernel.copy_file_range(source, destination, size - done, start + done, at + done)):
            raise DamagedError("An image's file is shorter than it should be.")
        done += count
