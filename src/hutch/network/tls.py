"""TLS over any wire."""

import asyncio
import contextlib
import ssl

from ..wire import Wire

HANDSHAKE_SECONDS = 30
_RECORD = 16 << 10


class TlsWire:
    def __init__(self, wire: Wire, context: ssl.SSLContext, server_name: str | None = None) -> None:
        """With a `server_name` it is the client."""
        self._wire, self._incoming, self._outgoing = wire, ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, not server_name, server_name)
        self._sending = asyncio.Lock()

    async def shake_hands(self) -> TlsWire:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            while True:
                try:
                    self._tls.do_handshake()
                    return self
                except ssl.SSLWantReadError:
                    pass
                finally:
                    await self._flush()
                await self._fill()

    async def receive(self) -> bytes:
        """All that has arrived, since a record is small. An end without notice is the protocol above's to judge."""
        records: list[bytes] = []
        while True:
            try:
                while record := self._tls.read(_RECORD):
                    records.append(record)
            except ssl.SSLWantReadError:
                if not records:
                    await self._fill()
                    continue
            except ssl.SSLEOFError, ssl.SSLZeroReturnError:
                pass
            except ssl.SSLError:
                if not records:
                    raise
            return b"".join(records)

    async def send(self, data: bytes) -> None:
        self._tls.write(data)
        await self._flush()

    async def finish(self) -> None:
        with contextlib.suppress(ssl.SSLError):  # The other end's notice is not waited for.
            self._tls.unwrap()
        await self._flush()
        await self._wire.finish()

    async def _fill(self) -> None:
        self._incoming.write(data) if (data := await self._wire.receive()) else self._incoming.write_eof()

    async def _flush(self) -> None:
        async with self._sending:
            if data := self._outgoing.read():
                await self._wire.send(data)
