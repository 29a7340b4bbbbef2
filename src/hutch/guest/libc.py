"""System calls that the standard library does not wrap."""

import ctypes
import os

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object) -> int:
    """Calls a C library function that returns -1 and sets errno when it fails."""
    result: int = getattr(_libc, name)(*(os.fsencode(a) if isinstance(a, str) else a for a in arguments))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result
