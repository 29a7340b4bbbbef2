"""Secrets. Their values go from the store to the egress process, and nowhere else."""

import asyncio
import hashlib
from collections.abc import Iterable
from datetime import UTC, datetime

from ..host.keyring import Keyring
from ..models.access import SetSecret, secret_ports
from ..models.errors import DamagedError, InvalidError, NotFoundError, QuotaError
from ..models.records import SecretInfo
from ..store import secrets as stored
from ..store.database import Database
from ..telemetry.logs import log
from .gateway import Gateway

MAX_SECRETS = 1000


class Secrets:
    def __init__(self, database: Database, keyring: Keyring, gateway: Gateway) -> None:
        self._database, self._keyring, self._gateway = database, keyring, gateway
        self._all: dict[str, stored.SecretRecord] = {}
        self._writing = asyncio.Lock()

    async def load(self) -> None:
        for record in await self._database.run(stored.everything):
            try:
                self._publish(record)
            except DamagedError as error:
                log.error("a secret cannot be read", secret=record.info.name, error=str(error))

    def describe(self, project: str) -> list[SecretInfo]:
        return [record.info for _, record in sorted(self._all.items()) if record.project == project]

    def find(self, project: str, name: str) -> stored.SecretRecord:
        if not (record := self._all.get(key_of(project, name))):
            raise NotFoundError(f"There is no secret {name!r:.80}. `hutch secret ls` lists them.")
        return record

    def check_usable(self, project: str, names: Iterable[str]) -> None:
        for name in names:
            try:
                self._value(self.find(project, name))
            except DamagedError as error:
                raise DamagedError(f"Secret {name} cannot be read; set it again. {error}") from None

    async def set(self, project: str, name: str, request: SetSecret) -> SecretInfo:
        """When this returns, no further request is sent with the old value."""
        async with self._writing:
            before = self._all.get(key := key_of(project, name))
            if not (hosts := request.hosts or (before and before.info.hosts)):
                raise InvalidError("A new secret needs the hosts that it may be sent to (--host).")
            if not before and len(self.describe(project)) >= MAX_SECRETS:
                raise QuotaError(f"There are already {MAX_SECRETS} secrets. Remove some with `hutch secret rm`.")
            headers = before.info.headers if before and request.headers is None else request.headers or []
            info = SecretInfo(name, hosts, headers, placeholder_of(name), datetime.now(UTC))
            record = stored.SecretRecord(info, project, self._keyring.seal(request.value, key))
            await self._database.run(stored.replace, record)
            self._publish(record)
        await self._gateway.confirm()
        return info

    async def remove(self, project: str, name: str) -> None:
        """Sandboxes that have it are left with a placeholder that stands for nothing."""
        async with self._writing:
            self.find(project, name)
            await self._database.run(stored.remove, project, name)
            del self._all[key := key_of(project, name)]
            self._gateway.set_secret(key, None)
        await self._gateway.confirm()

    def _value(self, record: stored.SecretRecord) -> str:
        return self._keyring.open(record.sealed, key_of(record.project, record.info.name))

    def _publish(self, record: stored.SecretRecord) -> None:
        info, key = record.info, key_of(record.project, record.info.name)
        self._all[key], hosts = record, [secret_ports(host) for host in info.hosts]
        self._gateway.set_secret(
            key,
            {"value": self._value(record), "placeholder": info.placeholder, "hosts": hosts, "headers": info.headers},
        )


def key_of(project: str, name: str) -> str:
    return f"{project}/{name}"


def placeholder_of(name: str) -> str:
    """It never changes, so one that a process or a snapshot holds goes on working."""
    return f"hutch-secret-{hashlib.sha256(name.encode()).hexdigest()[:24]}"
