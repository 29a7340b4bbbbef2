"""Mends the states of loopback TCP connections in what Debian's build has saved.

It hangs for ever on restoring a handshake (fixed by gVisor's commit a3e588741), and a client stays in one for as long
as its listener's backlog is full. Such a client is set back to just before its SYN, and sends that again; the
listener's half, which lasts for microseconds, is dropped.

A restored guest also draws other sequence numbers, so a new connection that met a TIME_WAIT would stall for up to a
minute. Those are ended early.

The format is that of gVisor's pkg/state/wire, and the fields are those of tcp.Endpoint in that one build.
"""

import mmap
import re
from pathlib import Path

_SYN_SENT, _SYN_RECEIVED, _TIME_WAIT, _CLOSED, _CONNECTING, _ERROR = 2, 3, 6, 7, 14, 15
_MENDED = {_SYN_SENT: _CONNECTING, _SYN_RECEIVED: _ERROR, _TIME_WAIT: _CLOSED}
_WINDOW, _STATE_WITHIN = 1 << 20, 2048


def _bytes(*values: int) -> bytes:
    """Each is a write of its own, with its length in front."""
    return b"".join(b"\0\0\0\1" + bytes([value]) for value in values)


_INT, _UINT, _NIL, _REF, _STRUCT, _FIELDS = (re.escape(_bytes(kind)) for kind in (1, 2, 5, 6, 11, 13))
_NUMBER = rb"(?:\0\0\0\x01[\x80-\xff]){0,9}\0\0\0\x01[\0-\x7f]"
_ATOMIC = b"%b%b(?:%b|%b%b|%b%b)" % (_STRUCT, _NUMBER, _NIL, _INT, _NUMBER, _UINT, _NUMBER)
_LIST = b"%b%b%b%b(?:%b|%b(?:%b){2}){2}" % (_STRUCT, _NUMBER, _FIELDS, _bytes(2), _NIL, _REF, _NUMBER)
# It has 52 fields, of which the first is a struct.
_ENDPOINT = _bytes(13, 52, 11)
# rcvMemUsed, ownedByUser, rcvQueue, and then state.
_STATE = re.compile(rb"(?:%b){2}%b%b\0\0\0\x01([\x01-\x0f])%b" % (_ATOMIC, _LIST, _UINT, _STRUCT))


def mend(state: Path) -> None:
    with state.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        # A window at a time, since a search holds the interpreter's lock.
        for window in range(0, len(data), _WINDOW):
            place = window - 1
            while (place := data.find(_ENDPOINT, place + 1, window + _WINDOW + len(_ENDPOINT) - 1)) >= 0:
                found = _STATE.search(data[place : place + _STATE_WITHIN])
                if found and found[1][0] in _MENDED:
                    data[place + found.start(1)] = _MENDED[found[1][0]]
