"""Archives and build contexts that clients have sent, until the job that they are for takes them."""

import asyncio
import secrets
from collections.abc import AsyncIterable, Callable
from pathlib import Path

from ..host.parts import Parts
from ..models.errors import NotFoundError, TooLargeError, disk_full
from ..models.units import format_size

_KEPT_SECONDS = 600


class Uploads:
    """They do not outlive the daemon."""

    def __init__(self, parts: Parts, max_size: int, disk_spare: Callable[[], int]) -> None:
        self._parts, self._max_size, self._disk_spare = parts, max_size, disk_spare
        self._waiting: dict[tuple[str, str], Path] = {}

    async def receive(self, project: str, content: AsyncIterable[bytes]) -> str:
        id, path = secrets.token_hex(8), self._parts.draft()
        try:
            with path.open("xb") as file:
                async for data in content:
                    if file.tell() + len(data) > self._max_size:
                        raise TooLargeError(f"The upload is over the limit of {format_size(self._max_size)}.")
                    if self._disk_spare() < len(data):
                        raise disk_full()
                    await asyncio.to_thread(file.write, data)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self._waiting[project, id] = path
        asyncio.get_running_loop().call_later(_KEPT_SECONDS, self._drop, project, id)
        return id

    def take(self, project: str, id: str, destination: Path) -> Path:
        if not (path := self._waiting.pop((project, id), None)):
            raise NotFoundError(f"There is no upload {id!r}. One is kept for a single use, for {_KEPT_SECONDS} s.")
        return path.rename(destination)

    def _drop(self, project: str, id: str) -> None:
        if path := self._waiting.pop((project, id), None):
            path.unlink()
