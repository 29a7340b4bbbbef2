"""What a client's first bytes say about the host that it wants."""

import asyncio
import contextlib
import re
import ssl
from dataclasses import dataclass
from typing import Literal

from ...models.rules import host_name
from ...wire import Wire
from ..http_relay import MAX_HEAD

_HELLO = re.compile(rb"\x16(\Z|\x03(.{0,3}\Z|...\x01))", re.DOTALL)
_METHOD = rb"[\r\n]*[A-Z][A-Z_-]{2,19}"
_REQUEST_LINE = re.compile(_METHOD + rb" \S+ HTTP/1\.\d\r?\n")
_START_OF_A_REQUEST = re.compile(_METHOD + rb" (?:/|https?://)")
_SSH_LINE = re.compile(rb"SSH-(2\.0|1\.99)-(?![^\n]*HTTP/)[^\n]*\n")
_FIRST_WORDS = (b"SSH-", b"GET ", b"HEAD ", b"POST ", b"PUT ", b"DELETE ", b"OPTIONS ", b"PATCH ")

_PAUSE_SECONDS = 1
_INVALID = "invalid"
_asked: list[str | None] = []


def _note_name(_: object, name: str | None, __: object) -> int:
    _asked.append(name)
    return ssl.ALERT_DESCRIPTION_ACCESS_DENIED


# It has OpenSSL read a ClientHello, and gets no further.
_READER = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
_READER.sni_callback = _note_name


@dataclass
class Greeting:
    """`data` is all that was read. Only TLS has a `name`, and need not."""

    kind: Literal["tls", "http", "ssh", "other"]
    data: bytes
    name: str | None = None


async def read_greeting(wire: Wire) -> Greeting:
    data = await wire.receive()
    if _HELLO.match(data):
        return await _read_hello(wire, data)
    with contextlib.suppress(TimeoutError):  # It only looked like the start of a request.
        while data and len(data) < MAX_HEAD and _is_unfinished(data.lstrip(b"\r\n")):
            async with asyncio.timeout(_PAUSE_SECONDS):
                if not (more := await wire.receive()):
                    break
                data += more
    return Greeting("http" if _REQUEST_LINE.match(data) else "ssh" if _SSH_LINE.match(data) else "other", data)


def _is_unfinished(line: bytes) -> bool:
    """Other protocols must not be kept waiting for more."""
    known = any(line and word[: len(line)] == line[: len(word)] for word in _FIRST_WORDS)
    return b"\n" not in line and (known or bool(_START_OF_A_REQUEST.match(line)))


async def _read_hello(wire: Wire, first: bytes) -> Greeting:
    incoming, read = ssl.MemoryBIO(), bytearray(first)
    reader = _READER.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    incoming.write(first)
    while True:
        _asked.clear()
        try:
            reader.do_handshake()
        except ssl.SSLWantReadError:
            if len(read) < MAX_HEAD and (more := await wire.receive()):
                incoming.write(more)
                read += more
                continue
        except ssl.SSLError:
            pass
        if not _asked:
            return Greeting("other", bytes(read))
        return Greeting("tls", bytes(read), _asked[0] and (host_name(_asked[0]) or _INVALID))
