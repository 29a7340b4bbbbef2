"""Secrets."""

import contextlib
from collections.abc import Sequence
from typing import Unpack

from ..models.errors import NotFoundError
from ..models.records import SecretInfo, from_json
from .client import segment
from .handle import Connected, Connection


class AsyncSecrets(Connected):
    """Values that sandboxes can send to certain hosts but never read. Nothing gives a value back."""

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._client = self._connect(connection)

    async def list(self) -> Sequence[SecretInfo]:
        return [from_json(SecretInfo, each) for each in (await self._client.call("GET", "/secrets"))["secrets"]]

    async def get(self, name: str) -> SecretInfo:
        return from_json(SecretInfo, await self._client.call("GET", f"/secrets/{segment(name)}"))

    async def set(
        self, name: str, value: str, *, hosts: Sequence[str] | None = None, headers: Sequence[str] | None = None
    ) -> SecretInfo:
        """Adds it, or rotates it at once. Without `hosts` or `headers`, one that is there keeps its own."""
        request = {"value": value, "hosts": hosts, "headers": headers}
        return from_json(SecretInfo, await self._client.call("PUT", f"/secrets/{segment(name)}", request))

    async def remove(self, name: str) -> None:
        """Sandboxes that have it can no longer use it."""
        await self.get(name)
        with contextlib.suppress(NotFoundError):  # An attempt whose reply was lost has removed it.
            await self._client.call("DELETE", f"/secrets/{segment(name)}")
