"""Who has which volume: one writer or many readers, from a sandbox's create until it is destroyed."""

from collections.abc import Mapping
from dataclasses import replace

from ..models.access import READ_ONLY
from ..models.errors import ConflictError, NotFoundError
from ..models.records import SandboxInfo, VolumeInfo
from ..store.volumes import VolumeRecord
from ..volumes.catalog import Volumes
from .background import Background
from .directory import Directory
from .origin import Attachment, Origin, as_written
from .snapshots.catalog import Catalog


class Attachments:
    def __init__(self, volumes: Volumes, directory: Directory, snapshots: Catalog, background: Background) -> None:
        self._volumes, self._directory, self._snapshots, self._background = volumes, directory, snapshots, background

    def attach(self, project: str, origin: Origin, wanted: Mapping[str, str]) -> Origin:
        """`origin` with those volumes, or with its own if none are `wanted`."""
        if origin.guest:
            if wanted and wanted != as_written(origin):
                advice = "Take one of files alone, or save it as an image."
                raise ConflictError(f"A snapshot of memory starts only with the volumes that it had. {advice}")
            for each in origin.recipe.volumes.values():
                if self._volumes.find(project, each.name).id != each.id:
                    raise NotFoundError(f"The snapshot needs an earlier volume called {each.name!r}, which has gone.")
            return origin
        if not wanted:
            return origin
        volumes = {}
        for path, text in sorted(wanted.items()):
            record = self._volumes.find(project, text.removesuffix(READ_ONLY))
            volumes[path] = Attachment(id=record.id, name=record.name, read_only=text.endswith(READ_ONLY))
        return replace(origin, recipe=origin.recipe.model_copy(update={"volumes": volumes}), edition="")

    def check_free(self, info: SandboxInfo) -> None:
        """There must be no await between this and the sandbox's entry in the directory."""
        for text in info.volumes.values():
            volume = self.describe(self._volumes.find(info.project, text.removesuffix(READ_ONLY)))
            if volume.writer or (volume.readers and not text.endswith(READ_ONLY)):
                holder = f"{'written' if volume.writer else 'read'} by sandbox {self._holder(volume)}"
                rule = "It takes one writer or many readers; destroy that sandbox first."
                raise ConflictError(f"Volume {volume.name} is being {holder}. {rule}")

    def describe(self, record: VolumeRecord) -> VolumeInfo:
        volume = VolumeInfo(record.name, record.id, record.size, record.created_at)
        for info in (sandbox.info for sandbox in self._directory if sandbox.info.project == record.project):
            if record.name in info.volumes.values():
                volume.writer = info.id
            elif record.name + READ_ONLY in info.volumes.values():
                volume.readers.append(info.id)
        return volume

    async def create(self, project: str, name: str, size: int) -> tuple[VolumeInfo, bool]:
        record, new = await self._background.finish(self._volumes.create(project, name, size))
        return self.describe(record), new

    async def remove(self, project: str, name: str) -> None:
        await self._background.finish(self._remove(project, name))

    def _holder(self, volume: VolumeInfo) -> str:
        sandbox = self._directory.get(volume.writer or volume.readers[0])
        assert sandbox
        return sandbox.label

    async def _remove(self, project: str, name: str) -> None:
        volume = self.describe(record := self._volumes.find(project, name))
        if volume.writer or volume.readers:
            raise ConflictError(f"Sandbox {self._holder(volume)} has volume {name}. Destroy it first.")
        for snapshot in self._snapshots.requested(project):
            if snapshot.contents.guest and any(v.id == record.id for v in snapshot.contents.recipe.volumes.values()):
                raise ConflictError(f"Snapshot {snapshot.label} cannot start without volume {name}. Remove it first.")
        await self._volumes.remove(record)
