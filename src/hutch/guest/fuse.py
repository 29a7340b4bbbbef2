"""Passes a FUSE mount's requests to rclone and the replies back, and mends its faults on the way.

Renaming a directory, it leaves behind the files that it is still uploading, and loses track of the rest. So that is
refused as if between two file systems, at which programs such as mv copy. It has the kernel trust a new file's name
for a minute, in which others' changes would not show. It reports what it lacks as an I/O error. And it takes inode
numbers from names, so a file that was renamed would pass for the next one of its old name.
"""

import contextlib
import errno
import os
import select
import socket
import stat
import struct
import threading

MAX_READ = 1 << 20
_LONGEST = MAX_READ + 4096
_REQUEST, _REPLY = struct.Struct("=IIQQ16x"), struct.Struct("=IiQ")
_LOOKUP, _GETATTR, _SETATTR, _MKNOD, _MKDIR, _RMDIR, _RENAME, _CREATE = 1, 3, 4, 8, 9, 11, 12, 35
# What a file system says that has no symbolic or hard links, and no extended attributes to set, get, list or remove.
_LACKING = dict.fromkeys((6, 13), errno.EPERM) | dict.fromkeys((21, 22, 23, 24), errno.ENOSYS)
_UNANSWERED = (2, 36, 42)  # Forgetting and interrupting.
# How much stands between a request's header and its first name.
_BEFORE_NAME = {_LOOKUP: 0, _MKDIR: 8, _RMDIR: 0, _RENAME: 8}
_ENTRY_MODE = struct.Struct(f"={_REPLY.size + 100}xI")
_NUMBER = struct.Struct("=Q")
_VALID_SECONDS_AT, _ENTRY_INODE_AT, _STATUS_INODE_AT = _REPLY.size + 16, _REPLY.size + 40, _REPLY.size + 16
# The number of a directory, and a name in it.
Entry = tuple[int, bytes]


def server_ends() -> tuple[socket.socket, socket.socket]:
    """To the server its end is like the device: one message to a read or a write."""
    ends = socket.socketpair(type=socket.SOCK_SEQPACKET)
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _LONGEST)
    return ends


class FuseRelay:
    def __init__(self, device: int, server: socket.socket) -> None:
        self._kernel, self._server = open(device, "r+b", buffering=0), server  # noqa: SIM115
        self._buffer = memoryview(bytearray(_LONGEST))
        # The requests that have no reply yet: each one's operation, its node, and what it names.
        self._asked: dict[int, tuple[int, int, Entry | None]] = {}
        self._directories: set[Entry] = set()

    def run(self) -> None:
        """Until either end goes, and then closes both."""
        with self._kernel, self._server:
            with contextlib.suppress(OSError):
                self._relay()
            # gVisor would leave their callers waiting for ever.
            os.set_blocking(self._kernel.fileno(), False)
            with contextlib.suppress(OSError):
                while self._kernel.readinto(self._buffer):
                    self._refuse(_REQUEST.unpack_from(self._buffer)[2], errno.ENOTCONN)
            for number in list(self._asked):
                self._refuse(number, errno.ENOTCONN)

    def _relay(self) -> None:
        waiting, buffer, kernel = select.poll(), self._buffer, self._kernel
        waiting.register(kernel, select.POLLIN)
        waiting.register(self._server, select.POLLIN)
        while True:
            for fd, _ in waiting.poll():
                asking = fd == kernel.fileno()
                if not (size := kernel.readinto(buffer) if asking else self._server.recv_into(buffer)):
                    return
                (self._pass_request if asking else self._pass_reply)(buffer[:size])

    def _pass_request(self, request: memoryview) -> None:
        (_, operation, number, node), entry = _REQUEST.unpack_from(request), None
        if operation in _BEFORE_NAME:
            entry = node, bytes(request[_REQUEST.size + _BEFORE_NAME[operation] :]).partition(b"\0")[0]
        if operation not in _UNANSWERED:
            self._asked[number] = operation, node, entry
        if operation == _RENAME and entry in self._directories:
            self._refuse(number, errno.EXDEV)
        elif operation in _LACKING:
            self._refuse(number, _LACKING[operation])
        else:
            self._server.send(request)

    def _pass_reply(self, reply: memoryview) -> None:
        _, error, number = _REPLY.unpack_from(reply)
        if not number:  # A notice. Linux takes a directory's lock for it, whose holder may be waiting for a reply.
            threading.Thread(target=self._write, args=[bytes(reply)], daemon=True).start()
            return
        operation, node, entry = self._asked.pop(number, (0, 0, None))
        if entry and error in (0, -errno.ENOENT):
            is_directory = len(reply) >= _ENTRY_MODE.size and stat.S_ISDIR(_ENTRY_MODE.unpack_from(reply)[0])
            (self._directories.add if is_directory else self._directories.discard)(entry)
        if operation in (_CREATE, _MKDIR) and not error:
            _NUMBER.pack_into(reply, _VALID_SECONDS_AT, 1)
        if operation in (_LOOKUP, _MKNOD, _MKDIR, _CREATE) and not error:
            _NUMBER.pack_into(reply, _ENTRY_INODE_AT, *_NUMBER.unpack_from(reply, _REPLY.size))
        if operation in (_GETATTR, _SETATTR) and not error:
            _NUMBER.pack_into(reply, _STATUS_INODE_AT, node)
        self._write(reply)

    def _write(self, message: bytes | memoryview) -> None:
        with contextlib.suppress(OSError, ValueError):  # Its caller has stopped waiting, or the mount has gone.
            self._kernel.write(message)

    def _refuse(self, number: int, error: int) -> None:
        self._pass_reply(memoryview(_REPLY.pack(_REPLY.size, -error, number)))
