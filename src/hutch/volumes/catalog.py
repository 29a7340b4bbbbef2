"""This node's volumes, which are all in memory."""

import asyncio
import contextlib
import errno
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path

from ..models.errors import ConflictError, HostError, NotFoundError, disk_full
from ..models.units import format_size
from ..store import volumes as stored
from ..store.database import Database
from ..store.volumes import VolumeRecord
from . import disk

# Beside a file that is to be removed unless it has a record.
_UNSETTLED = ".unsettled"


def file_of(directory: Path, id: str) -> Path:
    return directory / f"{id}.ext4"


class Volumes:
    """`admit` raises unless a project may have so many more bytes, and holds them for as long as its block."""

    def __init__(
        self,
        directory: Path,
        database: Database,
        node: str,
        admit: Callable[[str, int], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._directory, self._database, self._node, self._admit = directory, database, node, admit
        self._all: dict[tuple[str, str], VolumeRecord] = {}
        self._writing = asyncio.Lock()
        directory.mkdir(mode=0o700, exist_ok=True)

    async def load(self) -> None:
        self._all = {(each.project, each.name): each for each in await self._database.run(stored.on_node, self._node)}
        for marker in self._directory.glob(f"*{_UNSETTLED}"):
            await self._settle(marker.stem)

    def of(self, project: str) -> list[VolumeRecord]:
        return [record for (owner, _), record in sorted(self._all.items()) if owner == project]

    def with_id(self, id: str) -> VolumeRecord | None:
        return next((record for record in self._all.values() if record.id == id), None)

    def find(self, project: str, name: str) -> VolumeRecord:
        if not (record := self._all.get((project, name))):
            raise NotFoundError(f"There is no volume {name!r:.80}. Make it with `hutch volume create`.")
        return record

    async def create(self, project: str, name: str, size: int) -> tuple[VolumeRecord, bool]:
        """The volume, and whether it is new. Must not be cancelled."""
        async with self._writing:
            if existing := self._all.get((project, name)):
                if existing.size != size:
                    raise ConflictError(f"There is already a volume {name!r}, of {format_size(existing.size)}.")
                return existing, False
            record = VolumeRecord(project, name, secrets.token_hex(8), self._node, size, datetime.now(UTC))
            try:
                with self._admit(project, size):
                    self._marker(record.id).touch()
                    await asyncio.to_thread(disk.make, file_of(self._directory, record.id), size)
                await self._database.run(stored.insert, record)
                self._all[project, name] = record
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT):
                    raise disk_full() from error
                raise HostError(f"The volume could not be made: {error}") from error
            finally:
                await self._settle(record.id)
            return record, True

    async def remove(self, record: VolumeRecord) -> None:
        """Nothing finds it from the start, unless this fails. Must not be cancelled."""
        key = record.project, record.name
        del self._all[key]
        try:
            with contextlib.suppress(OSError):  # A full disk must not keep space from being freed.
                self._marker(record.id).touch()
            await self._database.run(stored.remove, record.id)
        except BaseException:
            self._all[key] = record
            raise
        finally:
            await self._settle(record.id)

    async def _settle(self, id: str) -> None:
        if all(record.id != id for record in self._all.values()):
            await asyncio.to_thread(file_of(self._directory, id).unlink, missing_ok=True)
        self._marker(id).unlink(missing_ok=True)

    def _marker(self, id: str) -> Path:
        return self._directory / f"{id}{_UNSETTLED}"
