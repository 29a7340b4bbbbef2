"""Writes a file so that it appears whole or not at all."""

import contextlib
import errno
import os

from .tree import MAX_DEPTH

_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Replacement:
    """A new file that takes `name` in `directory` at `commit`. It replaces a link there and never follows it."""

    def __init__(self, directory: int, name: bytes, mode: int, hidden: bool = True) -> None:
        """Unless `hidden`, a name that is free is written in place, which saves a rename."""
        self._directory, self._name = directory, name
        self._draft = temporary_name() if hidden else name
        try:
            self.fd = os.open(self._draft, _NEW, mode, dir_fd=directory)
        except FileExistsError:
            self._draft = temporary_name()
            self.fd = os.open(self._draft, _NEW, mode, dir_fd=directory)

    def write(self, data: bytes | memoryview) -> None:
        while data:
            data = data[os.write(self.fd, data) :]

    def commit(self) -> None:
        if self._draft != self._name:
            os.rename(self._draft, self._name, src_dir_fd=self._directory, dst_dir_fd=self._directory)
        os.close(self.fd)
        self.fd = -1

    def discard(self) -> None:
        """Does nothing after `commit`."""
        if self.fd >= 0:
            with contextlib.suppress(FileNotFoundError):
                # One that was written in place may have been replaced meanwhile.
                if os.path.samestat(os.fstat(self.fd), os.lstat(self._draft, dir_fd=self._directory)):
                    os.unlink(self._draft, dir_fd=self._directory)
            os.close(self.fd)
            self.fd = -1


def temporary_name() -> bytes:
    return b".hutch-" + os.urandom(8).hex().encode()


def make_directories(path: str) -> None:
    """With a limit, since os.makedirs recurses once for each level."""
    if os.path.isdir(path):
        return
    if path.count("/") > MAX_DEPTH:
        raise OSError(errno.ENAMETOOLONG, f"The path is more than {MAX_DEPTH} directories deep", path)
    os.makedirs(path, exist_ok=True)
