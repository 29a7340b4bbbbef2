"""What a machine's runtime and agent print."""

import asyncio
import contextlib
import os
from pathlib import Path

from ..host.processes import readable

_KEPT = 8 << 10
_PIPE_SIZE = 1 << 20


class Console:
    """A named pipe that is read only at the end. Unlike a file, a guest cannot fill the host's disk with it."""

    def __init__(self, directory: Path) -> None:
        self._path = directory / "console"
        with contextlib.suppress(FileExistsError):
            os.mkfifo(self._path, 0o600)
        self._reader = os.open(self._path, os.O_RDONLY | os.O_NONBLOCK)

    def open_for_guest(self) -> int:
        """For reading too, so that a write does not fail while no daemon runs."""
        return os.open(self._path, os.O_RDWR)

    async def written(self, seconds: float) -> None:
        """Returns when there is something to read, or nothing is left that could write, or time is up."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(readable(self._reader), seconds)

    def read(self) -> str:
        try:
            return os.read(self._reader, _PIPE_SIZE)[-_KEPT:].decode(errors="replace")
        except BlockingIOError:
            return ""

    def close(self) -> None:
        os.close(self._reader)
