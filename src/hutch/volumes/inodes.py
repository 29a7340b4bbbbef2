"""The files of the volume that is this process's root, by numbers that hold in any process that serves it.

A number is the ext4 file handle: the inode, and above it the generation. So a guest can be restored to a new server.
"""

import contextlib
import ctypes
import errno
import os
import secrets
import struct
from collections.abc import Iterator

from ..guest import libc

_ROOT = 1
# The file system's own root is above what guests see. One that reached it could put a link in place of their directory.
_ABOVE_THE_ROOT = 2
_HANDLE, _INODE_AND_GENERATION = struct.Struct("=IiQ"), 1


class Inodes:
    """`own_files` is /proc/self/fd, in which a descriptor's number is a name for its file, link or not."""

    def __init__(self, own_files: int) -> None:
        self.own_files = own_files
        self._root = os.open("/", os.O_RDONLY)
        # Files that the guest has open, which must outlive their names: a descriptor, and the guest's handles.
        self._open: dict[int, tuple[int, set[int]]] = {_ROOT: (self._root, {0})}

    @contextlib.contextmanager
    def found(self, number: int) -> Iterator[int]:
        """A descriptor that is good for a path only."""
        if number in self._open:
            fd = os.dup(self._open[number][0])
        elif number & 0xFFFF_FFFF == _ABOVE_THE_ROOT:
            raise OSError(errno.ESTALE, "")
        else:
            handle = _HANDLE.pack(8, _INODE_AND_GENERATION, number)
            fd = libc.call("open_by_handle_at", self._root, handle, os.O_PATH | os.O_NOFOLLOW)
        try:
            yield fd
        finally:
            os.close(fd)

    @contextlib.contextmanager
    def opened(self, fd: int, flags: int) -> Iterator[int]:
        """Without waiting, should it be a pipe."""
        made = os.open(str(fd), flags | os.O_NONBLOCK, dir_fd=self.own_files)
        try:
            yield made
        finally:
            os.close(made)

    def number_of(self, directory: int, name: bytes) -> int:
        handle, mount = ctypes.create_string_buffer(_HANDLE.pack(8, 0, 0)), ctypes.c_int()
        libc.call("name_to_handle_at", directory, name, handle, ctypes.byref(mount), 0)
        number: int = _HANDLE.unpack_from(handle.raw)[2]
        return number

    def hold(self, number: int) -> int:
        """Returns a handle for `release`. One from an earlier server matches none."""
        if number not in self._open:
            with self.found(number) as fd:
                self._open[number] = os.dup(fd), set()
        self._open[number][1].add(handle := secrets.randbits(63) + 1)
        return handle

    def release(self, number: int, handle: int) -> None:
        if handle and number in self._open:
            fd, handles = self._open[number]
            handles.discard(handle)
            if not handles:
                del self._open[number]
                os.close(fd)
