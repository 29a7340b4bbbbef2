"""Reads a file or a tree into a stream."""

import errno
import os
import stat
from collections.abc import Generator, Iterator

from ..framing import CHUNK
from . import DIRECTORY, ENTRY, FILE, HARDLINK, LEAVE, SKIPPED, SYMLINK, Tally

_BATCH, _MOST_UNMEASURED = 1 << 17, 8 << 20
# Non-blocking, in case a file turns into a pipe just before it is opened.
_READ = os.O_RDONLY | os.O_NONBLOCK


def pack(path: str, tally: Tally) -> Generator[bytes]:
    """`path` itself may be a link, and is followed. Links below it are carried as links."""
    batch: list[bytes] = []
    size = 0
    for piece in _Packer(tally).root(os.fsencode(path)):
        if len(piece) >= _BATCH and batch:
            yield b"".join(batch)
            batch, size = [], 0
        batch.append(piece)
        size += len(piece)
        if size >= _BATCH:
            yield b"".join(batch)
            batch, size = [], 0
    if batch:
        yield b"".join(batch)


def measure(path: str) -> int:
    """The bytes of file content that `pack` would carry."""
    if not os.path.isdir(path):
        return os.stat(path).st_size
    found = (os.lstat(os.path.join(parent, name)) for parent, _, names in os.walk(path) for name in names)
    return sum({(s.st_dev, s.st_ino): s.st_size for s in found if stat.S_ISREG(s.st_mode)}.values())


class _Packer:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._root = b""
        self._first_names: dict[tuple[int, int], bytes] = {}

    def root(self, path: bytes) -> Iterator[bytes]:
        self._root = path
        mode = os.stat(os.fsdecode(path)).st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            raise OSError(errno.EINVAL, "Not a regular file or a directory", os.fsdecode(path))
        yield from self._opened(os.open(os.fsdecode(path), _READ), ())

    def _opened(self, fd: int, parts: tuple[bytes, ...]) -> Iterator[bytes]:
        try:
            self._tally.count_entry(len(parts))
            status = os.fstat(fd)
            name = parts[-1] if parts else b""
            if stat.S_ISDIR(status.st_mode):
                yield _entry(DIRECTORY, name, status)
                yield from self._children(fd, parts)
                yield ENTRY.pack(LEAVE, 0, 0, 0, 0)
            elif first := self._earlier_name(status, parts):
                yield _entry(HARDLINK, name, status, len(first)) + first
            elif not parts and not status.st_size:  # The kernel's files claim to be empty.
                content = self._unmeasured(fd)
                yield _entry(FILE, name, status, len(content)) + content
            else:
                yield _entry(FILE, name, status, status.st_size)
                yield from self._content(fd, status.st_size, parts)
        finally:
            os.close(fd)

    def _children(self, directory: int, parts: tuple[bytes, ...]) -> Iterator[bytes]:
        with os.scandir(directory) as scan:
            children = list(scan)
        for child in children:
            name = os.fsencode(child.name)
            try:
                if child.is_symlink():
                    self._tally.count_entry(len(parts))
                    target = os.readlink(name, dir_fd=directory)
                    yield _entry(SYMLINK, name, child.stat(follow_symlinks=False), len(target)) + target
                    continue
                if not (child.is_file() or child.is_dir()):
                    self._tally.skipped += 1
                    yield ENTRY.pack(SKIPPED, 0, 0, 0, len(name)) + name
                    continue
                fd = os.open(name, _READ | os.O_NOFOLLOW, dir_fd=directory)
            except FileNotFoundError:  # Removed since it was listed.
                continue
            except OSError as error:
                raise OSError(error.errno, error.strerror, self._path((*parts, name))) from None
            yield from self._opened(fd, (*parts, name))

    def _content(self, fd: int, remaining: int, parts: tuple[bytes, ...]) -> Iterator[bytes]:
        while remaining:
            data = os.read(fd, min(remaining, CHUNK))
            if not data:
                raise OSError(errno.ESTALE, "The file shrank while it was being read", self._path(parts))
            remaining -= len(data)
            self._tally.bytes += len(data)
            yield data

    def _unmeasured(self, fd: int) -> bytes:
        with open(fd, "rb", closefd=False) as file:
            content = file.read(_MOST_UNMEASURED + 1) or b""
        if len(content) > _MOST_UNMEASURED:
            raise OSError(errno.EFBIG, "The file has no size, and is too long to be measured", self._path(()))
        self._tally.bytes += len(content)
        return content

    def _earlier_name(self, status: os.stat_result, parts: tuple[bytes, ...]) -> bytes | None:
        if status.st_nlink < 2:
            return None
        path = b"/".join(parts)
        first = self._first_names.setdefault((status.st_dev, status.st_ino), path)
        return None if first == path else first

    def _path(self, parts: tuple[bytes, ...]) -> str:
        return os.fsdecode(os.path.join(self._root, *parts))


def _entry(kind: int, name: bytes, status: os.stat_result, size: int = 0) -> bytes:
    modified = max(min(status.st_mtime_ns, (1 << 63) - 1), -(1 << 63))
    return ENTRY.pack(kind, stat.S_IMODE(status.st_mode), modified, size, len(name)) + name
