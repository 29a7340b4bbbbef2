"""What a client's first bytes say about the host that it wants."""

import re
import ssl
from dataclasses import dataclass
from typing import Literal

from ...models.rules import host_name
from ...wire import Wire
from ..http_relay import MAX_HEAD

_TLS_RECORD = 0x16
_METHOD = rb"[\r\n]*[A-Z][A-Z_-]{2,19}"
_REQUEST_LINE = re.compile(_METHOD + rb" \S+ HTTP/1\.\d\r?\n")
# Other protocols have such words too, and must not be kept waiting for more.
_UNFINISHED_LINE = re.compile(_METHOD + rb" (?:/|https?://)[^\n]*")
_METHODS = (b"GET ", b"HEAD ", b"POST ", b"PUT ", b"DELETE ", b"OPTIONS ", b"PATCH ")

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
    if data and data[0] == _TLS_RECORD:
        return await _read_hello(wire, data)
    while len(data) < MAX_HEAD and (_UNFINISHED_LINE.fullmatch(data) or _may_be_a_method(data)):
        if not (more := await wire.receive()):
            break
        data += more
    return Greeting("http" if _REQUEST_LINE.match(data) else "ssh" if data.startswith(b"SSH-") else "other", data)


def _may_be_a_method(data: bytes) -> bool:
    return len(data) > 2 and any(method.startswith(data) for method in _METHODS)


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
        name = _asked[0] if _asked else None
        return Greeting("tls", bytes(read), name and host_name(name))
