"""Spares each start of runsc a wait of about 10 ms, of which a machine's start has three.

It registers for a memory barrier that only its KVM platform uses, and the kernel answers that after an RCU grace
period. This filter has the kernel answer at once, without registering.
"""

import ctypes
import platform
import struct

from ...guest import libc

_PR_SET_SECCOMP, _FILTER = 22, 2
_MEMBARRIER = {"x86_64": 324, "aarch64": 283}
_REGISTER_PRIVATE_EXPEDITED = 16
_LOAD, _SKIP_UNLESS, _RETURN = 0x20, 0x15, 0x06
_NUMBER_AT, _FIRST_ARGUMENT_AT = 0, 16
_SUCCEED, _ALLOW = 0x0005_0000, 0x7FFF_0000


def skip_barrier_registration() -> None:
    """For the calling thread, and all that it starts."""
    program = [
        (_LOAD, 0, _NUMBER_AT),
        (_SKIP_UNLESS, 3, _MEMBARRIER[platform.machine()]),
        (_LOAD, 0, _FIRST_ARGUMENT_AT),
        (_SKIP_UNLESS, 1, _REGISTER_PRIVATE_EXPEDITED),
        (_RETURN, 0, _SUCCEED),
        (_RETURN, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HxBI", *instruction) for instruction in program))
    libc.call("prctl", _PR_SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
