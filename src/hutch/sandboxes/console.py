"""What a machine's runtime and agent print."""

import asyncio
import contextlib
import os
from pathlib import Path

from ..host.processes import readable

_KEPT = 8 << 10
_PIPE_SIZE = 1 << 20
_PAUSE_SECONDS = 0.1


class Console:
    """A named pipe, of which the daemon saves the end. Given a file, a guest could fill the host's disk."""

    def __init__(self, directory: Path) -> None:
        self._pipe, self._saved = directory / "console", directory / "console.log"
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self._pipe, 0o600)
        self._reader = os.open(self._pipe, os.O_RDONLY | os.O_NONBLOCK)
        self._tail = self._saved.read_bytes() if self._saved.exists() else b""
        self._news, self._ended = asyncio.Event(), False
        self._following: asyncio.Task[None] | None = None

    def open_for_guest(self) -> int:
        """For reading too, so that a write does not fail while no daemon runs."""
        return os.open(self._pipe, os.O_RDWR)

    def follow(self) -> None:
        async def keep_saving() -> None:
            while True:
                await readable(self._reader)
                self._ended = not self._save()
                self._news.set()
                if self._ended:
                    return
                await asyncio.sleep(_PAUSE_SECONDS)  # Bounds the work that a flood can cause.

        self._following = asyncio.create_task(keep_saving())

    async def said(self, text: str, seconds: float) -> None:
        """Returns when that has been written, or nothing is left that could write. May raise TimeoutError."""
        async with asyncio.timeout(seconds):
            while text.encode() not in self._tail and not self._ended:
                await self.news()

    async def news(self) -> None:
        """Returns when something has been written since it last did. For one caller at a time."""
        await self._news.wait()
        self._news.clear()

    def read(self) -> str:
        self._save()
        return self._tail.decode(errors="replace")

    async def close(self) -> None:
        if self._following and self._following.cancel():
            await asyncio.wait([self._following])
        os.close(self._reader)

    def _save(self) -> bool:
        """False once every writer has gone."""
        with contextlib.suppress(OSError):  # Nothing to read, or no room to save it.
            if not (data := os.read(self._reader, _PIPE_SIZE)):
                return False
            self._tail = (self._tail + data)[-_KEPT:]
            self._saved.write_bytes(self._tail)
        return True
