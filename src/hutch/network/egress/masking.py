"""Takes secrets out of what servers send, as it streams."""

import json
import string
import zlib
from collections.abc import Iterable, Iterator
from urllib.parse import quote

from wsproto.frame_protocol import FrameProtocol, Opcode, ParseFailed

from ...wire import PIECE

_OF_A_WORD = f"{string.ascii_letters}{string.digits}_-./+=%~:\\".encode()
_ANY_HEADER = 32 + zlib.MAX_WBITS


def spellings(value: str) -> set[bytes]:
    """The ways in which a server is likely to repeat it."""
    in_json = json.dumps(value)[1:-1]
    return {each.encode() for each in (value, quote(value, safe=""), in_json, in_json.replace("/", "\\/"))}


class Mask:
    """Stars take a secret's place, so lengths stay right.

    An unfinished word is held back whether or not it starts as a secret does, or a guest that has its guesses echoed
    would learn one letter by letter.
    """

    def __init__(self, secrets: Iterable[bytes]) -> None:
        self._secrets = sorted(secrets, key=len, reverse=True)
        plain = not b"".join(self._secrets).strip(_OF_A_WORD)
        self._alphabet = _OF_A_WORD if plain else bytes(range(32, 127))
        self._longest, self._held = max(map(len, self._secrets), default=1), b""

    def whole(self, data: bytes) -> bytes:
        for secret in self._secrets:
            if secret in data:
                data = data.replace(secret, b"*" * len(secret))
        return data

    def feed(self, data: bytes) -> Iterator[bytes]:
        data = self.whole(self._held + data if self._held else data)
        start = max(len(data) - self._longest + 1, 0)
        cut = start + len(data[start:].rstrip(self._alphabet))
        self._held = data[cut:]
        yield data[:cut] if self._held else data

    def end(self) -> bytes:
        held, self._held = self._held, b""
        return bytes(held)


class Inflated:
    """For a server that compresses though it was asked not to."""

    def __init__(self, mask: Mask) -> None:
        self._mask, self._inflater = mask, zlib.decompressobj(_ANY_HEADER)
        self.end = mask.end

    def feed(self, data: bytes) -> Iterator[bytes]:
        try:
            while (piece := self._inflater.decompress(data, PIECE)) or self._inflater.unused_data:
                yield from self._mask.feed(piece)
                data = self._inflater.unconsumed_tail
                if self._inflater.eof:
                    data, self._inflater = self._inflater.unused_data, zlib.decompressobj(_ANY_HEADER)
        except zlib.error as error:
            raise ValueError from error


class Frames:
    """Masks the messages of a WebSocket, so that the end of one is never held back for the start of the next."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._reader, self._writer = (FrameProtocol(client, extensions=[]) for client in (True, False))

    def feed(self, data: bytes) -> Iterator[bytes]:
        return map(bytes, self._masked(data))

    def _masked(self, data: bytes) -> Iterator[bytes | bytearray]:
        self._reader.receive_bytes(data)
        try:
            for frame in self._reader.received_frames():
                payload = frame.payload
                if isinstance(payload, tuple):
                    yield self._writer.close(payload[0], self._mask.whole(payload[1].encode()).decode())
                elif frame.opcode in (Opcode.PING, Opcode.PONG):
                    assert not isinstance(payload, str)
                    yield (self._writer.ping if frame.opcode == Opcode.PING else self._writer.pong)(
                        self._mask.whole(payload)
                    )
                else:
                    text, last = isinstance(payload, str), frame.message_finished
                    masked = b"".join(self._mask.feed(payload.encode() if isinstance(payload, str) else payload))
                    masked += self._mask.end() if last else b""
                    yield self._writer.send_data(masked.decode() if text else masked, last)
        except ParseFailed as error:
            raise ValueError from error

    def end(self) -> bytes:
        return b""
