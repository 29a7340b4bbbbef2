"""The files of snapshots. It is the record that makes one exist; a directory without one is being made or removed."""

import asyncio
import contextlib
import os
import shutil
from collections.abc import Container
from pathlib import Path

from ...host.checksums import checksum
from ...host.durable import flush

# Beside a directory that is to be removed unless it has a record.
_UNSETTLED = ".unsettled"


class Vault:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        directory.mkdir(mode=0o700, exist_ok=True)

    def state(self, id: str) -> Path:
        return self._directory / id

    def begin(self, id: str) -> Path:
        self.unsettle(id)
        self.state(id).mkdir(mode=0o700)
        return self.state(id)

    def link(self, source: str, id: str) -> None:
        """The files never change, so two snapshots can share them."""
        for file in self.state(source).iterdir():
            os.link(file, self.state(id) / file.name)

    def size(self, id: str) -> int:
        """Without holes."""
        return sum(min(status.st_size, status.st_blocks * 512) for status in map(os.stat, self.state(id).iterdir()))

    async def seal(self, id: str) -> dict[str, str]:
        """Puts the files on disk, and returns their checksums."""
        files = sorted(self.state(id).iterdir())
        # All at once, so that the file system commits them together.
        flushes = asyncio.gather(
            *(asyncio.to_thread(flush, path) for path in (*files, self.state(id), self._directory))
        )
        checksums, _ = await asyncio.gather(asyncio.to_thread(lambda: {f.name: checksum(f) for f in files}), flushes)
        return checksums

    async def damage(self, id: str, checksums: dict[str, str]) -> str | None:
        def examine() -> str | None:
            for name, expected in checksums.items():
                try:
                    if checksum(self.state(id) / name) != expected:
                        return f"{name} does not match its checksum"
                except OSError as error:
                    return f"{name} cannot be read ({error.strerror})"
            return None

        return await asyncio.to_thread(examine)

    def settle(self, id: str) -> None:
        self._marker(id).unlink(missing_ok=True)

    def unsettle(self, id: str) -> None:
        with contextlib.suppress(OSError):  # On a full disk. Garbage collection then finds the directory later.
            self._marker(id).touch()

    async def remove(self, id: str) -> None:
        await asyncio.to_thread(shutil.rmtree, self.state(id), ignore_errors=True)
        self.settle(id)

    async def clear_debris(self, recorded: Container[str]) -> None:
        for id in [marker.stem for marker in self._directory.glob(f"*{_UNSETTLED}")]:
            self.settle(id) if id in recorded else await self.remove(id)

    def strays(self, recorded: Container[str]) -> list[str]:
        """Complete snapshots that have no record, as when the database has come back from a backup."""
        ids = [path.name for path in self._directory.iterdir() if path.is_dir()]
        return [id for id in ids if id not in recorded and not self._marker(id).exists()]

    def _marker(self, id: str) -> Path:
        return self._directory / f"{id}{_UNSETTLED}"
