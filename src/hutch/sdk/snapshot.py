"""A snapshot."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Self, Unpack

from ..models.errors import NotFoundError
from ..models.records import ImageInfo, SnapshotInfo, from_json
from .client import Client, segment
from .handle import Connected, Connection, HasId, reference_to, tag_query
from .images import Progress, make_image


class SnapshotBase(Connected):
    """All of `AsyncSnapshot` that does not make sandboxes."""

    def __init__(self, client: Client, info: SnapshotInfo) -> None:
        self.id, self.name, self.last_seen = info.id, info.name, info
        self._client, self._path = client, f"/snapshots/{info.id}"

    def __repr__(self) -> str:
        return f"<Snapshot {self.name or self.id}>"

    @classmethod
    async def get(cls, reference: str, **connection: Unpack[Connection]) -> Self:
        """By id, name or a unique id prefix of at least four characters."""
        client = cls._connect(connection)
        return cls(client, from_json(SnapshotInfo, await client.call("GET", f"/snapshots/{segment(reference)}")))

    @classmethod
    async def list(
        cls,
        tags: Mapping[str, str] | None = None,
        *,
        sandbox: str | HasId | None = None,
        deleted: bool = False,
        **connection: Unpack[Connection],
    ) -> Sequence[Self]:
        """Newest first. With `sandbox`, those in its history. With `deleted`, also those that only the tree needs."""
        client = cls._connect(connection)
        query = {"tag": tag_query(tags), "sandbox": sandbox and reference_to(sandbox), "deleted": deleted}
        found = await client.pages("/snapshots", "snapshots", query | {"limit": 1000})
        return [cls(client, from_json(SnapshotInfo, each)) for each in found]

    async def info(self) -> SnapshotInfo:
        self.last_seen = from_json(SnapshotInfo, await self._client.call("GET", self._path))
        return self.last_seen

    async def save_as_image(self, name: str, *, progress: Progress | None = None) -> ImageInfo:
        """Its files, without its memory or its sandbox's variables."""
        return await make_image(self._client, "save", {"snapshot": self.id, "name": name}, progress)

    async def delete(self) -> None:
        """Sandboxes and snapshots that descend from it are not affected. Works again."""
        with contextlib.suppress(NotFoundError):
            await self._client.call("DELETE", self._path)
