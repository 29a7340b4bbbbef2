"""Answers the requests of a guest's FUSE, as Linux's include/uapi/linux/fuse.h describes them at version 7.31.

The guest checks its own users' permissions. It is hostile: every name is one step, and no link is ever followed.
"""

import ctypes
import errno
import os
import stat
import struct
from collections.abc import Callable

from ..guest import libc
from ..guest.linux.volumes import LARGEST_WRITE, TRUSTED_SECONDS
from .inodes import Inodes

_IN, _OUT = struct.Struct("=IIQQII8x"), struct.Struct("=IiQ")
_ATTRIBUTES = struct.Struct("=3Q3q10I")
_SET = struct.Struct("=I12xQ8xqq8xII4xI4xII")
_MODE, _UID, _GID, _SIZE, _ATIME, _MTIME = (1 << bit for bit in range(6))
_TRANSFER, _AFTER_TRANSFER = struct.Struct("=8xQI12xI"), 40
_HOST_ENTRY, _ENTRY = struct.Struct("=QQHB"), struct.Struct("=QQII")
_TRUSTED = round(TRUSTED_SECONDS * 1e9)
# BIG_WRITES, AUTO_INVAL_DATA, MAX_PAGES and NO_OPENDIR_SUPPORT. Without a write-back cache, what is written is here.
_FEATURES = 1 << 5 | 1 << 12 | 1 << 22 | 1 << 24
_NO_FLUSH = 1 << 5
_OMIT = (1 << 30) - 2


def answer(inodes: Inodes, message: memoryview) -> bytes:
    _, operation, unique, number, uid, gid = _IN.unpack_from(message)
    try:
        if not (act := _OPERATIONS.get(operation)):
            raise OSError(errno.ENOSYS, "")
        with inodes.found(number or 1) as fd:
            result, error = act(_Request(inodes, number, fd, (uid, gid), message[_IN.size :])) or b"", 0
    except OSError as failure:
        result, error = b"", failure.errno or errno.EIO
    except Exception:  # The request was malformed.
        result, error = b"", errno.EINVAL
    return _OUT.pack(_OUT.size + len(result), -error, unique) + result


class _Request:
    """About the file with that `number`, which `fd` is."""

    def __init__(self, inodes: Inodes, number: int, fd: int, owner: tuple[int, int], body: memoryview) -> None:
        self._inodes, self._number, self._fd, self._owner, self._body = inodes, number, fd, owner, body

    def init(self) -> bytes:
        return struct.pack("=4I2H2IH34x", 7, 31, LARGEST_WRITE, _FEATURES, 0, 0, LARGEST_WRITE, 1, LARGEST_WRITE >> 12)

    def lookup(self) -> bytes:
        return self._entry(self._name(0))

    def getattr(self) -> bytes:
        return struct.pack("=QI4x", 0, _TRUSTED) + _attributes(os.fstat(self._fd))

    def setattr(self) -> bytes:
        given, size, atime, mtime, atime_part, mtime_part, mode, uid, gid = _SET.unpack_from(self._body)
        name, own_files = str(self._fd), self._inodes.own_files
        if given & (_UID | _GID):
            os.chown(name, uid if given & _UID else -1, gid if given & _GID else -1, dir_fd=own_files)
        if given & _MODE:
            os.chmod(name, stat.S_IMODE(mode), dir_fd=own_files)
        if given & _SIZE:
            with self._inodes.opened(self._fd, os.O_WRONLY) as file:
                os.ftruncate(file, size)
        if given & (_ATIME | _MTIME):
            times = atime, atime_part if given & _ATIME else _OMIT, mtime, mtime_part if given & _MTIME else _OMIT
            libc.call("utimensat", own_files, name, struct.pack("4q", *times), 0)
        return self.getattr()

    def readlink(self) -> bytes:
        return os.readlink(b"", dir_fd=self._fd)

    def symlink(self) -> bytes:
        os.symlink(self._text(len(name := self._name(0)) + 1), name, dir_fd=self._fd)
        return self._adopt(name)

    def mknod(self) -> bytes:
        if stat.S_IFMT(mode := self._word(0)) not in (stat.S_IFREG, stat.S_IFIFO, stat.S_IFSOCK):
            raise OSError(errno.EPERM, "")
        os.mknod(name := self._name(16), mode, dir_fd=self._fd)
        return self._adopt(name)

    def mkdir(self) -> bytes:
        os.mkdir(name := self._name(8), stat.S_IMODE(self._word(0)), dir_fd=self._fd)
        return self._adopt(name)

    def unlink(self) -> None:
        os.unlink(self._name(0), dir_fd=self._fd)

    def rmdir(self) -> None:
        os.rmdir(self._name(0), dir_fd=self._fd)

    def rename(self, names_at: int = 8, flags: int = 0) -> None:
        old = self._name(names_at)
        with self._inodes.found(self._word(0, "Q")) as directory:
            libc.call("renameat2", self._fd, old, directory, self._name(names_at + len(old) + 1), flags)

    def rename_with_flags(self) -> None:
        self.rename(16, self._word(8) & 0b11)  # Not the third, which makes a device.

    def link(self) -> bytes:
        with self._inodes.found(self._word(0, "Q")) as file:
            os.link(str(file), name := self._name(8), src_dir_fd=self._inodes.own_files, dst_dir_fd=self._fd)
        return self._entry(name)

    def open(self) -> bytes:
        with self._inodes.opened(self._fd, self._word(0) & os.O_ACCMODE):
            return struct.pack("=QI4x", self._inodes.hold(self._number), _NO_FLUSH)

    def create(self) -> bytes:
        os.mknod(name := self._name(16), stat.S_IFREG | stat.S_IMODE(self._word(4)), dir_fd=self._fd)
        entry = self._adopt(name)
        return entry + struct.pack("=QI4x", self._inodes.hold(int.from_bytes(entry[:8], "little")), _NO_FLUSH)

    def read(self) -> bytes:
        offset, size, _ = _TRANSFER.unpack_from(self._body)
        with self._inodes.opened(self._fd, os.O_RDONLY) as file:
            return os.pread(file, min(size, LARGEST_WRITE), offset)

    def write(self) -> bytes:
        offset, _, flags = _TRANSFER.unpack_from(self._body)
        with self._inodes.opened(self._fd, os.O_WRONLY | flags & os.O_APPEND) as file:
            return struct.pack("=I4x", os.pwrite(file, self._body[_AFTER_TRANSFER:], offset))

    def statfs(self) -> bytes:
        disk = os.fstatvfs(self._fd)
        counts = disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree
        return struct.pack("=5Q3I28x", *counts, disk.f_bsize, disk.f_namemax, disk.f_frsize)

    def release(self) -> None:
        self._inodes.release(self._number, self._word(0, "Q"))

    def fsync(self) -> None:
        with self._inodes.opened(self._fd, os.O_RDONLY) as file:
            os.fsync(file)

    def readdir(self) -> bytes:
        """ext4's offsets are hashes of the names, so they hold from one call to the next."""
        offset, size, _ = _TRANSFER.unpack_from(self._body)
        listing, result, at = ctypes.create_string_buffer(min(size, LARGEST_WRITE)), bytearray(), 0
        with self._inodes.opened(self._fd, os.O_RDONLY | os.O_DIRECTORY) as directory:
            os.lseek(directory, offset, os.SEEK_SET)
            filled = libc.call("getdents64", directory, listing, ctypes.c_size_t(len(listing)))
        while at < filled:
            inode, following, length, kind = _HOST_ENTRY.unpack_from(listing, at)
            name = ctypes.string_at(ctypes.addressof(listing) + at + _HOST_ENTRY.size)
            entry = _ENTRY.pack(inode, following, len(name), kind) + name + bytes(-len(name) % 8)
            if len(result) + len(entry) > size:
                break
            result += entry
            at += length
        return bytes(result)

    def fallocate(self) -> None:
        offset, length, mode = struct.unpack_from("=8xqqI", self._body)
        with self._inodes.opened(self._fd, os.O_WRONLY) as file:
            libc.call("fallocate", file, mode, ctypes.c_int64(offset), ctypes.c_int64(length))

    def _word(self, at: int, kind: str = "I") -> int:
        word: int = struct.unpack_from(f"={kind}", self._body, at)[0]
        return word

    def _text(self, at: int) -> bytes:
        return bytes(self._body[at : at + 4096]).partition(b"\0")[0]

    def _name(self, at: int) -> bytes:
        if (name := self._text(at)) in (b"", b".", b"..") or b"/" in name:
            raise OSError(errno.EINVAL, "")
        return name

    def _adopt(self, name: bytes) -> bytes:
        """Gives what has just been made to whoever asked for it."""
        uid, gid = self._owner
        inherits_group = os.fstat(self._fd).st_mode & stat.S_ISGID
        os.chown(name, uid, -1 if inherits_group else gid, dir_fd=self._fd, follow_symlinks=False)
        return self._entry(name)

    def _entry(self, name: bytes) -> bytes:
        status = os.lstat(name, dir_fd=self._fd)
        return struct.pack("=Q24xII", self._inodes.number_of(self._fd, name), _TRUSTED, _TRUSTED) + _attributes(status)


def _attributes(s: os.stat_result) -> bytes:
    seconds, parts = zip(*(divmod(time, 10**9) for time in (s.st_atime_ns, s.st_mtime_ns, s.st_ctime_ns)), strict=True)
    rest = s.st_mode, s.st_nlink, s.st_uid, s.st_gid, 0, s.st_blksize, 0
    return _ATTRIBUTES.pack(s.st_ino, s.st_size, s.st_blocks, *seconds, *parts, *rest)


_OPERATIONS: dict[int, Callable[[_Request], bytes | None]] = {
    1: _Request.lookup,
    3: _Request.getattr,
    4: _Request.setattr,
    5: _Request.readlink,
    6: _Request.symlink,
    8: _Request.mknod,
    9: _Request.mkdir,
    10: _Request.unlink,
    11: _Request.rmdir,
    12: _Request.rename,
    13: _Request.link,
    14: _Request.open,
    15: _Request.read,
    16: _Request.write,
    17: _Request.statfs,
    18: _Request.release,
    20: _Request.fsync,
    26: _Request.init,
    28: _Request.readdir,
    30: _Request.fsync,
    35: _Request.create,
    43: _Request.fallocate,
    45: _Request.rename_with_flags,
}
