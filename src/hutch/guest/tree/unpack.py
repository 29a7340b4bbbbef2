"""Writes a stream out as a file or a tree, and never outside its destination, whoever made the stream.

Every step is relative to an open directory and follows no link, so neither a link in the stream nor one that
an earlier transfer left can redirect a write.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Generator
from functools import partial

from ..replacement import Replacement, make_directories, temporary_name
from . import DIRECTORY, ENTRY, FILE, HARDLINK, LEAVE, MAX_TARGET, SKIPPED, SYMLINK, Tally, TreeError

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY
_Parser = Generator[None]
Unfinished = set[tuple[int, int, bytes]]


class Unpacker:
    """Feed it the stream, call `finish`, and always `close` it.

    The stream's root becomes `destination`, a tree being merged into one that is there. If `destination` ends with
    a slash, the root goes into it as `name` instead. With `within`, `destination` is relative to that directory,
    and no link on the way down from it is followed either.

    A `trusted` stream keeps its setuid and setgid bits, may pass through existing links to directories such as
    /bin, and if it is a single file goes into a directory at `destination`. For any other that is an error: a
    caller who relied on it for a file would one day get a tree, merged over everything in that directory.

    `unfinished` holds the directories that were made and do not have their modes yet. Give a retry the same one.
    """

    def __init__(
        self,
        destination: str,
        name: str,
        *,
        within: str | None = None,
        trusted: bool = False,
        unfinished: Unfinished | None = None,
    ) -> None:
        self._unfinished = set() if unfinished is None else unfinished
        self.tally = Tally()
        self._destination, self._name, self._within, self._trusted = destination, name, within, trusted
        self._mode_mask = 0o7777 if trusted else 0o1777
        self._root = -1
        self._parts: list[bytes] = []
        self._pending = memoryview(b"")
        self._done = False
        self._parser = self._parse_root()

    def feed(self, data: bytes | memoryview) -> None:
        self._pending = memoryview(data)
        try:
            next(self._parser, None)
        except OSError as error:
            path = os.path.join(self._within or "", self._destination, *map(os.fsdecode, self._parts))
            raise OSError(error.errno, error.strerror, path) from None
        if self._pending:
            raise TreeError("The stream goes on after the end of its tree.")

    def finish(self) -> None:
        if not self._done:
            raise TreeError("The stream ended before its tree did.")

    def close(self) -> None:
        self._parser.close()

    def _take(self, size: int) -> Generator[None, None, bytes]:
        taken = bytes(self._pending[:size])
        self._pending = self._pending[size:]
        while len(taken) < size:
            yield
            more = self._pending[: size - len(taken)]
            self._pending = self._pending[len(more) :]
            taken += more
        return taken

    def _parse_root(self) -> _Parser:
        kind, mode, modified, size, name_length = ENTRY.unpack((yield from self._take(ENTRY.size)))
        yield from self._take(name_length)
        if kind not in (FILE, DIRECTORY):
            raise TreeError("The stream starts with neither a file nor a directory.")
        self.tally.count_entry(0)
        parent, name = self._open_parent(kind)
        try:
            if kind == FILE:
                yield from self._file(parent, name, mode, modified, size)
            else:
                yield from self._directory(parent, name, mode, modified)
        finally:
            os.close(parent)
        self._done = True

    def _open_parent(self, kind: int) -> tuple[int, bytes]:
        """The open directory that will hold the root, and the root's name there."""
        path = self._destination
        if path.endswith("/") and self._name in ("", ".", "..", "/"):  # It has no name of its own.
            path += "."
        elif path.endswith("/") or (self._trusted and kind == FILE and os.path.isdir(path)):
            path = self._destination = os.path.join(path, os.fsdecode(_checked(os.fsencode(self._name))))
        if self._trusted and kind == FILE:
            path = os.path.realpath(path)
        if self._within is None:
            start, name = os.path.split(path)
            above = []
        else:
            start, (*above, name) = self._within, os.path.normpath(path).split("/")
        whole = os.path.join(start, *above, name)
        if not self._trusted and os.path.islink(whole):
            raise OSError(errno.ELOOP, "The destination is a link; name its target instead")
        if kind == FILE:
            _refuse_to_replace_unless_plain(whole)
        make_directories(start or ".")
        fd = os.open(start or ".", _DIRECTORY)
        try:
            return _descend(fd, [os.fsencode(part) for part in above], create=True), os.fsencode(name)
        finally:
            os.close(fd)

    def _directory(self, parent: int, name: bytes, mode: int, modified: int) -> _Parser:
        fd, created = self._enter(parent, name)
        try:
            if not self._parts:
                self._root = fd
            status = os.fstat(fd)
            identity = status.st_dev, status.st_ino, name
            if created:
                self._unfinished.add(identity)
                os.fchmod(fd, mode & self._mode_mask | stat.S_IRWXU)
            yield from self._children(fd)
            if identity in self._unfinished:  # A directory that was already there keeps its own mode.
                self._stamp(fd, mode, modified)
                self._unfinished.discard(identity)
        finally:
            os.close(fd)

    def _children(self, directory: int) -> _Parser:
        while True:
            kind, mode, modified, size, name_length = ENTRY.unpack((yield from self._take(ENTRY.size)))
            if kind == LEAVE:
                return
            name = _checked((yield from self._take(name_length)))
            self._parts.append(name)
            self.tally.count_entry(len(self._parts))
            if kind == FILE:
                yield from self._file(directory, name, mode, modified, size)
            elif kind == DIRECTORY:
                yield from self._directory(directory, name, mode, modified)
            elif kind in (SYMLINK, HARDLINK) and size <= MAX_TARGET:
                target = yield from self._take(size)
                if kind == SYMLINK:
                    self._symlink(directory, name, target, modified)
                else:
                    self._hardlink(directory, name, target)
            elif kind == SKIPPED:
                self.tally.skipped += 1
            else:
                raise TreeError("The stream has a malformed entry.")
            self._parts.pop()

    def _enter(self, parent: int, name: bytes) -> tuple[int, bool]:
        try:
            os.mkdir(name, 0o700, dir_fd=parent)
            created = True
        except FileExistsError:
            created = False
            if self._trusted:
                with contextlib.suppress(OSError):
                    return os.open(name, _DIRECTORY, dir_fd=parent), False
            if stat.S_ISLNK(os.lstat(name, dir_fd=parent).st_mode):
                os.unlink(name, dir_fd=parent)
                return self._enter(parent, name)
        return os.open(name, _DIRECTORY | os.O_NOFOLLOW, dir_fd=parent), created

    def _file(self, directory: int, name: bytes, mode: int, modified: int, size: int) -> _Parser:
        file = Replacement(directory, name, 0o600, hidden=size > len(self._pending))
        try:
            while size:
                if not self._pending:
                    yield
                data, self._pending = self._pending[:size], self._pending[size:]
                file.write(data)
                size -= len(data)
                self.tally.bytes += len(data)
            self._stamp(file.fd, mode, modified)
            file.commit()
        finally:
            file.discard()

    def _stamp(self, fd: int, mode: int, modified: int) -> None:
        os.fchmod(fd, mode & self._mode_mask)
        os.utime(fd, ns=(modified, modified))

    def _symlink(self, directory: int, name: bytes, target: bytes, modified: int) -> None:
        if b"\0" in target:
            raise TreeError("The stream has a malformed link.")
        _put(directory, name, partial(os.symlink, target, dir_fd=directory))
        os.utime(name, ns=(modified, modified), dir_fd=directory, follow_symlinks=False)

    def _hardlink(self, directory: int, name: bytes, target: bytes) -> None:
        *above, original = target.split(b"/")
        source = _descend(self._root, above, follow=self._trusted)
        try:
            link = partial(os.link, src_dir_fd=source, dst_dir_fd=directory, follow_symlinks=False)
            _put(directory, name, partial(link, _checked(original)))
        finally:
            os.close(source)


def _checked(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or b"/" in name or b"\0" in name:
        raise TreeError(f"{os.fsdecode(name)[:100]!r} is not a file name.")
    return name


def _refuse_to_replace_unless_plain(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        mode = os.lstat(path).st_mode
        if stat.S_ISDIR(mode):
            raise OSError(errno.EISDIR, "Is a directory; to put a file into it, end it with /")
        if not stat.S_ISREG(mode):  # Such as /dev/null.
            raise OSError(errno.EINVAL, "Not a regular file")


def _descend(start: int, parts: list[bytes], create: bool = False, follow: bool = False) -> int:
    fd = os.dup(start)
    for part in parts:
        try:
            if create:
                with contextlib.suppress(FileExistsError):
                    os.mkdir(_checked(part), dir_fd=fd)
            below = os.open(_checked(part), _DIRECTORY | (0 if follow else os.O_NOFOLLOW), dir_fd=fd)
        finally:
            os.close(fd)
        fd = below
    return fd


def _put(directory: int, name: bytes, make: Callable[[bytes], None]) -> None:
    """Makes a link called `name`, in place of anything but a directory."""
    try:
        make(name)
    except FileExistsError:
        draft = temporary_name()
        make(draft)
        try:
            os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft, dir_fd=directory)
