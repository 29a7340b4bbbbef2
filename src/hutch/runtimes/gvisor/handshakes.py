"""Mends saved state that has a TCP handshake in it, which Debian's build would hang on for ever when restoring.

A loopback connection stays in its handshake for as long as its listener's backlog is full. Such a client is set back
to just before its SYN, and sends that again. The listener's half is dropped, as an overloaded server's would be.
The format is that of gVisor's pkg/state/wire, and the fault is the one that its commit a3e588741 fixed.
"""

import contextlib
import mmap
from collections.abc import Iterator
from pathlib import Path

_SYN_SENT, _SYN_RECEIVED, _CONNECTING, _ERROR = 2, 3, 14, 15
_MENDED = {_SYN_SENT: _CONNECTING, _SYN_RECEIVED: _ERROR}
_TYPE = b"pkg/tcpip/transport/tcp.Endpoint"
_UINT, _NIL, _REF, _STRING, _SLICE, _ARRAY, _STRUCT, _EMPTY, _FIELDS, _INTERFACE = 2, 5, 6, 7, 8, 9, 11, 12, 13, 14
# Each write has its length in front, and numbers are written a byte at a time.
_LENGTH, _ONE_BYTE = 4, b"\0\0\0\1"
_WINDOW, _LONGEST_ENDPOINT = 1 << 20, 1 << 14


def mend(state: Path) -> None:
    with state.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        name = len(_TYPE).to_bytes(_LENGTH) + _TYPE
        if (described := next(_places(data, name), None)) is None:
            return
        reader = _Reader(data, described + len(name))
        fields = [reader.text() for _ in range(reader.number())]
        start = b"".join(_ONE_BYTE + bytes([byte]) for byte in (_FIELDS, len(fields)))
        for place in _places(data, start):
            # The guest's own bytes are in here too, and may look like the start of an endpoint.
            with contextlib.suppress(IndexError, ValueError, RecursionError):
                reader = _Reader(data, place + len(start))
                kinds = [reader.skip() for _ in range(fields.index(b"state"))]
                if kinds[1] == _STRUCT and reader.number() == _UINT and (found := reader.number()) in _MENDED:
                    data[reader.at - 1] = _MENDED[found]


def _places(data: mmap.mmap, wanted: bytes) -> Iterator[int]:
    """A window at a time, since a search holds the interpreter's lock."""
    for window in range(0, len(data), _WINDOW):
        place = window - 1
        while (place := data.find(wanted, place + 1, window + _WINDOW + len(wanted) - 1)) >= 0:
            yield place


class _Reader:
    def __init__(self, data: mmap.mmap, at: int) -> None:
        self.at = at
        self._data, self._end = data, at + _LONGEST_ENDPOINT

    def number(self) -> int:
        value = shift = 0
        while self.at < self._end and self._data[self.at : self.at + _LENGTH] == _ONE_BYTE:
            byte, self.at = self._data[self.at + _LENGTH], self.at + _LENGTH + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value
        raise ValueError

    def text(self, size: int | None = None) -> bytes:
        size = self.number() if size is None else size
        if (end := self.at + _LENGTH + size) > self._end:
            raise ValueError
        self.at = end
        return self._data[end - size : end]

    def skip(self, kind: int | None = None) -> int:
        """Passes over one value, and returns its kind."""
        kind = self.number() if kind is None else kind
        if kind < _NIL:
            self.number()
        elif kind == _STRING:
            self.text()
        elif kind in (_REF, _SLICE):
            *_, steps = (self.number() for _ in range(2 if kind == _REF else 4))
            for _ in range(steps):
                if (step := self.number()) & 1:  # The name of a field, not an index.
                    self.text(step // 2 + 1)
            if steps:
                self._skip_type()
        elif kind == _ARRAY:
            shared = None
            for _ in range(min(self.number(), _LONGEST_ENDPOINT)):
                shared = self.skip(shared)
        elif kind == _FIELDS:
            for _ in range(self.number()):
                self.skip()
        elif kind in (_STRUCT, _INTERFACE):
            self.number() if kind == _STRUCT else self._skip_type()
            self.skip()
        elif kind not in (_NIL, _EMPTY):
            raise ValueError
        return kind

    def _skip_type(self) -> None:
        """It is an id, a pointer, an array, a slice, a map or nil."""
        if (kind := self.number()) in (0, 2):
            self.number()
        for _ in range({1: 1, 2: 1, 3: 1, 4: 2}.get(kind, 0)):
            self._skip_type()
