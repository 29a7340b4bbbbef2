"""Warm pools."""

from collections.abc import Sequence
from typing import Unpack

from ..models.errors import HostError
from ..models.records import PoolInfo, from_json
from .client import async_client, segment
from .endpoint import Endpoint
from .sandbox import Connection

_POLL_SECONDS = 0.02


class AsyncPools:
    """How many running sandboxes are kept ready for each image."""

    _connect = staticmethod(async_client)

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._client = self._connect(Endpoint.find(**connection))

    async def list(self) -> Sequence[PoolInfo]:
        return [from_json(PoolInfo, pool) for pool in (await self._client.call("GET", "/pools"))["pools"]]

    async def set(self, image: str, size: int, *, wait: bool = False) -> PoolInfo:
        """With `wait`, returns when the pool is full, or raises HostError if it cannot be filled."""
        pool = from_json(PoolInfo, await self._client.call("PUT", f"/pools/{segment(image)}", {"size": size}))
        while wait and pool.ready < pool.size:
            if pool.error:
                raise HostError(f"The pool has {pool.ready} of {pool.size}. {pool.error}")
            await self._client.transport.sleep(_POLL_SECONDS)
            removed = PoolInfo(image, 0, 0, pool.hits, pool.misses, None)
            pool = next((each for each in await self.list() if each.image == image), removed)
        return pool

    async def remove(self, image: str) -> None:
        await self._client.call("DELETE", f"/pools/{segment(image)}")
