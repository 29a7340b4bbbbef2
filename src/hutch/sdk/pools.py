"""Warm pools."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Unpack
from urllib.parse import quote

from ..models.errors import HostError, InvalidError
from ..models.records import PoolInfo, from_json
from .handle import Connected, Connection, HasId, reference_to

_POLL_SECONDS = 0.02


class AsyncPools(Connected):
    """How many running sandboxes are kept ready for each image or snapshot."""

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._client = self._connect(connection)

    async def list(self) -> Sequence[PoolInfo]:
        return [from_json(PoolInfo, pool) for pool in (await self._client.call("GET", "/pools"))["pools"]]

    async def set(self, source: str | HasId, size: int, *, wait: bool = False) -> PoolInfo:
        """`source` is an image or a snapshot. With `wait`, returns when the pool is full or raises HostError."""
        pool = from_json(PoolInfo, await self._client.call("PUT", _path_of(source), {"size": size}))
        while wait and pool.ready < pool.size:
            if pool.error:
                raise HostError(f"The pool has {pool.ready} of {pool.size}. {pool.error}")
            await self._client.transport.sleep(_POLL_SECONDS)
            same = (each for each in await self.list() if (each.image, each.snapshot) == (pool.image, pool.snapshot))
            pool = next(same, replace(pool, size=0, ready=0))
        return pool

    async def remove(self, source: str | HasId) -> None:
        await self._client.call("DELETE", _path_of(source))


def _path_of(source: str | HasId) -> str:
    if not isinstance(reference := reference_to(source), str) or not reference.strip("./"):
        raise InvalidError(f"{source!r} is not an image or a snapshot.")
    return f"/pools/{quote(reference, safe='', errors='surrogateescape')}"
