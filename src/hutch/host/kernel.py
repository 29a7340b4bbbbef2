"""System calls that portable builds of Python, such as conda's and uv's, leave out of `os` and `signal`."""

import ctypes

from ..guest import libc

P_PIDFD = 3
# These have the same numbers on every architecture.
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN = 424, 434
_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    return libc.call("memfd_create", name, _MFD_CLOEXEC)


def pidfd_open(pid: int) -> int:
    return libc.call("syscall", _PIDFD_OPEN, pid, 0)


def pidfd_send_signal(fd: int, number: int) -> None:
    libc.call("syscall", _PIDFD_SEND_SIGNAL, fd, number, None, 0)


def copy_file_range(source: int, destination: int, size: int, start: int, at: int) -> int:
    places = [ctypes.byref(ctypes.c_int64(place)) for place in (start, at)]
    return libc.call("copy_file_range", source, places[0], destination, places[1], min(size, 1 << 30), 0)
