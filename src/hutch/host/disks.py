"""A private, size-limited file system for each machine.

It is ext4 on a loop device over a sparse file with no name. Nothing needs undoing: the kernel frees all three
when their last user exits. The file system is as large as the host's, and its limit is a count of reserved
blocks, which can change in microseconds while it is in use.
"""

import contextlib
import errno
import fcntl
import os
import struct
import threading
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from ..models.fields import MAX_DISK
from . import kernel, namespaces, programs

_BLOCK = 4096
_FREE_BLOCKS_AT = 1024 + 12  # In the superblock.
_LOOP_CONFIGURE, _LOOP_CTL_GET_FREE = 0x4C0A, 0x4C82
_LOOP_CONFIG = struct.Struct("=II52xI240x")  # The backing file, the block size and the flags.
_AUTOCLEAR, _DIRECT_IO = 4, 16
_MS_NOSUID_NODEV_NOATIME = 2 | 4 | 1024
# No journal and no backups: the contents never outlive the machine, let alone a crash of the host.
_FORMAT = ["-O", "^has_journal,^resize_inode,sparse_super2", "-E", "num_backup_sb=0,lazy_itable_init=1,nodiscard"]
_OPTIONS = "discard,noinit_itable,no_prefetch_block_bitmaps,nobarrier,errors=continue"


class DiskMaker:
    def __init__(self, directory: Path) -> None:
        """Formats one file system, and keeps the little that is not zeros to copy from."""
        self._directory = directory
        self._attaching = threading.Lock()
        host = os.statvfs(directory)
        self._size = min(host.f_blocks * host.f_frsize, MAX_DISK + (MAX_DISK >> 6)) // _BLOCK * _BLOCK
        with ExitStack() as undo:
            undo.callback(os.close, fd := kernel.memfd_create("blank"))
            os.ftruncate(fd, self._size)
            format = ["mkfs.ext4", "-qF", "-b", str(_BLOCK), "-m", "0", "-N", "16", *_FORMAT]
            programs.run(*format, f"/proc/self/fd/{fd}", pass_fds=[fd])
            written = [(start, os.pread(fd, end - start, start)) for start, end in extents(fd)]
            self._blank = [(start, data) for start, data in written if data.strip(b"\0")]
            self.blocks = int.from_bytes(os.pread(fd, 4, _FREE_BLOCKS_AT), "little")

    def mount_new(self, target: Path) -> str:
        """Mounts a new disk, in a mount namespace of the caller's own. Returns the device's name."""
        with ExitStack() as undo:
            undo.callback(os.close, backing := os.open(self._directory, os.O_TMPFILE | os.O_RDWR, 0o600))
            os.ftruncate(backing, self._size)
            for offset, data in self._blank:
                os.pwrite(backing, data, offset)
            with self._attaching:
                device = _attach(backing, undo)
            namespaces.mount(f"/dev/{device}", target, "ext4", _OPTIONS, _MS_NOSUID_NODEV_NOATIME)
        return device


class Quota:
    def __init__(self, device: str, blocks: int) -> None:
        # Kept open: that ties it to this file system, whoever gets the device's name next.
        self._fd = os.open(f"/sys/fs/ext4/{device}/reserved_clusters", os.O_WRONLY)
        self._blocks = blocks

    def set(self, size: int) -> None:
        os.pwrite(self._fd, b"%d" % max(self._blocks - size // _BLOCK, 0), 0)

    def close(self) -> None:
        os.close(self._fd)


def _attach(backing: int, undo: ExitStack) -> str:
    undo.callback(os.close, control := os.open("/dev/loop-control", os.O_RDWR))
    for _ in range(100):
        device = f"loop{fcntl.ioctl(control, _LOOP_CTL_GET_FREE)}"
        undo.callback(os.close, fd := os.open(f"/dev/{device}", os.O_RDWR))
        try:
            # Direct I/O, or the host would cache every block twice.
            fcntl.ioctl(fd, _LOOP_CONFIGURE, _LOOP_CONFIG.pack(backing, _BLOCK, _AUTOCLEAR | _DIRECT_IO))
            return device
        except OSError as error:
            if error.errno != errno.EBUSY:  # Another program took the device first.
                raise
    raise OSError(errno.EBUSY, "No loop device stayed free for long enough")


def extents(fd: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        yield start, (end := os.lseek(fd, start, os.SEEK_HOLE))


def size_of(path: Path) -> int:
    """The blocks of a file or a tree, which may be changing. A file with several names counts once."""
    sizes = {}
    for each in (path, *path.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            status = each.lstat()
            sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())
