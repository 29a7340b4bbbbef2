"""Passes a FUSE mount's requests to rclone and the replies back, but keeps it from renaming a directory.

It would leave behind the files that it is still uploading, and lose track of the rest. Told that the two names are on
different file systems, programs such as mv copy instead.
"""

import contextlib
import errno
import select
import socket
import stat
import struct

MAX_READ = 1 << 20
_LONGEST = MAX_READ + 4096
_REQUEST, _REPLY = struct.Struct("=IIQQ16x"), struct.Struct("=IiQ")
_LOOKUP, _MKDIR, _RMDIR, _RENAME = 1, 9, 11, 12
# How much stands between a request's header and its first name.
_BEFORE_NAME = {_LOOKUP: 0, _MKDIR: 8, _RMDIR: 0, _RENAME: 8}
_ENTRY_MODE = struct.Struct(f"={_REPLY.size + 100}xI")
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
        self._asked: dict[int, Entry] = {}
        self._directories: set[Entry] = set()

    def run(self) -> None:
        """Until either end goes, and then closes both."""
        waiting, buffer, kernel = select.poll(), memoryview(bytearray(_LONGEST)), self._kernel
        with kernel, self._server, contextlib.suppress(OSError):
            waiting.register(kernel, select.POLLIN)
            waiting.register(self._server, select.POLLIN)
            while True:
                for fd, _ in waiting.poll():
                    asking = fd == kernel.fileno()
                    if not (size := kernel.readinto(buffer) if asking else self._server.recv_into(buffer)):
                        return
                    (self._pass_request if asking else self._pass_reply)(buffer[:size])

    def _pass_request(self, request: memoryview) -> None:
        _, operation, number, parent = _REQUEST.unpack_from(request)
        if operation in _BEFORE_NAME:
            entry = parent, bytes(request[_REQUEST.size + _BEFORE_NAME[operation] :]).partition(b"\0")[0]
            if operation != _RENAME:
                self._asked[number] = entry
            elif entry in self._directories:
                return self._pass_reply(memoryview(_REPLY.pack(_REPLY.size, -errno.EXDEV, number)))
        self._server.send(request)
        return None

    def _pass_reply(self, reply: memoryview) -> None:
        _, error, number = _REPLY.unpack_from(reply)
        if (entry := self._asked.pop(number, None)) and error in (0, -errno.ENOENT):
            is_directory = len(reply) >= _ENTRY_MODE.size and stat.S_ISDIR(_ENTRY_MODE.unpack_from(reply)[0])
            (self._directories.add if is_directory else self._directories.discard)(entry)
        with contextlib.suppress(OSError):  # Its caller has stopped waiting.
            self._kernel.write(reply)
