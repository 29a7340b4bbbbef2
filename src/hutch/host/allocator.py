"""Tunes malloc for a process that relays bytes."""

from ..guest import libc

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3


def keep_freed_buffers() -> None:
    """Or it would give each back to the kernel, and have its pages faulted in again for the next."""
    libc.call("mallopt", _MMAP_THRESHOLD, 8 << 20)
    libc.call("mallopt", _TRIM_THRESHOLD, 16 << 20)
