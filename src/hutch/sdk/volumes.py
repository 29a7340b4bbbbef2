"""Volumes."""

import contextlib
from collections.abc import Sequence
from typing import Unpack

from ..models.errors import NotFoundError
from ..models.records import VolumeInfo, from_json
from .client import segment
from .handle import Connected, Connection


class AsyncVolumes(Connected):
    """Named file systems that outlive sandboxes. Each takes one writer or many readers."""

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._client = self._connect(connection)

    async def list(self) -> Sequence[VolumeInfo]:
        return [from_json(VolumeInfo, each) for each in (await self._client.call("GET", "/volumes"))["volumes"]]

    async def get(self, name: str) -> VolumeInfo:
        return from_json(VolumeInfo, await self._client.call("GET", f"/volumes/{segment(name)}"))

    async def create(self, name: str, size: int | str = "1G") -> VolumeInfo:
        """One that is already there with that size is returned as it is."""
        return from_json(VolumeInfo, await self._client.call("PUT", f"/volumes/{segment(name)}", {"size": size}))

    async def remove(self, name: str) -> None:
        """With all its files. Refused while a sandbox has it or a snapshot needs it."""
        await self.get(name)
        with contextlib.suppress(NotFoundError):  # An attempt whose reply was lost has removed it.
            await self._client.call("DELETE", f"/volumes/{segment(name)}")
