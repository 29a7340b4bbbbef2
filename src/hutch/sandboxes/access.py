"""Turns a sandbox's record into what the egress process lets it reach, and what its agent is told of that."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

from ..host import config
from ..host.cache import content_key
from ..host.keyring import Keyring
from ..models.access import Bucket, in_full
from ..models.errors import DamagedError, InvalidError
from ..models.records import Network, SandboxInfo
from ..network import orders
from ..network.authority import certificate_of
from ..network.gateway import Gateway, Report
from ..network.secrets import Secrets, key_of, placeholder_of
from ..store import sandboxes as stored
from ..store.database import Database
from ..store.sandboxes import SandboxRecord
from ..telemetry.logs import log
from .channel import Arguments
from .machine import NO_ACCESS, Machine
from .projects import Projects

_KEYS = {"access_key", "secret_key", "session_token"}


class Access:
    def __init__(
        self,
        settings: config.Network,
        gateway: Gateway,
        secrets: Secrets,
        keyring: Keyring,
        database: Database,
        projects: Projects,
    ) -> None:
        self.default = settings.default.applied_to("public")
        self._gateway, self._secrets, self._keyring, self._database = gateway, secrets, keyring, database
        self._projects = projects
        self._certificates = certificate_of(gateway.settings["authority"]) + gateway.settings["certificates"]
        self._always_relied_on = bool(settings.mirrors or settings.ca_files)
        self._listeners: dict[str, Callable[[str], object]] = {}
        gateway.on_events = self._record

    def check_secrets(self, project: str, names: list[str], env: Mapping[str, str]) -> None:
        self._secrets.check_usable(project, names)
        if both := [name for name in names if name in env]:
            raise InvalidError(f"{both[0]} is both a variable and a secret. Give it as the secret alone.")

    def grant(self, machine: Machine, record: SandboxRecord) -> None:
        """Replaces what the machine may reach."""
        info = record.info
        self._gateway.grant(
            machine.manifest.link.guest_address,
            {
                "sandbox": info.id,
                "parent": info.forked_from,
                "rules": self._rules(info.project, info.network),
                "secrets": [key_of(info.project, name) for name in info.secrets],
                "buckets": dict(self._buckets(record)),
            },
        )

    async def confirm(self) -> None:
        await self._gateway.confirm()

    def for_agent(self, info: SandboxInfo | None = None) -> Arguments:
        """Every sandbox trusts the authority, so that a secret which comes later works too."""
        placeholders = {name: placeholder_of(name) for name in (info.secrets if info else [])}
        relied_on = self._always_relied_on or bool(placeholders)
        return {"certificates": self._certificates, "relied_on": relied_on, "placeholders": placeholders}

    def for_build(self) -> Arguments:
        """What a step trusts stays in its image."""
        return self.for_agent() if self._always_relied_on else NO_ACCESS

    @contextlib.contextmanager
    def granted(
        self, machine: Machine, project: str, network: Network, on_event: Callable[[str], object]
    ) -> Iterator[None]:
        """For a machine that is no sandbox's, and so has no events of its own."""
        self._listeners[machine.id] = on_event
        self._gateway.grant(
            machine.manifest.link.guest_address,
            {
                "sandbox": machine.id,
                "parent": None,
                "rules": self._rules(project, network),
                "secrets": [],
                "buckets": {},
            },
        )
        try:
            yield
        finally:
            del self._listeners[machine.id]

    def seal(self, project: str, bucket: Bucket) -> tuple[dict[str, Any], str]:
        """What anybody may see of a mount, and its keys."""
        shown = bucket.model_dump(include=Bucket.model_fields.keys() - _KEYS)
        return shown, self._keyring.seal(bucket.model_dump_json(include=_KEYS), _purpose(project, shown))

    def _rules(self, project: str, network: Network) -> orders.Rules:
        opening = None if self._projects.find(project).private_networks else in_full(self.default)["allow"]
        return cast(orders.Rules, in_full(network) | {"opening": opening})

    def _buckets(self, record: SandboxRecord) -> Iterator[tuple[str, orders.Bucket]]:
        for path, mount in record.info.mounts.items():
            try:
                keys = json.loads(self._keyring.open(record.mount_keys[path], _purpose(record.info.project, mount)))
            except DamagedError as error:
                log.error("a mount's keys cannot be read", sandbox=record.info.id, error=str(error))
                continue
            bucket = {
                "bucket": mount["url"].split("/")[2],
                "prefix": prefix_of(mount),
                "endpoint": mount["endpoint"] or f"https://s3.{mount['region']}.amazonaws.com",
                "region": mount["region"],
                "read_only": mount["read_only"],
                "public_only": not self._projects.find(record.info.project).private_networks,
            }
            yield mount_id(path, mount), cast(orders.Bucket, bucket | keys)

    async def _record(self, reports: list[Report]) -> None:
        for _, owner, _, message in reports:
            if listener := self._listeners.get(owner):
                listener(message)
        await self._database.run(stored.add_reported, reports)


def mount_id(path: str, mount: Mapping[str, Any]) -> str:
    return content_key(path, mount["url"], str(mount["endpoint"]), str(mount["read_only"]))


def prefix_of(mount: Mapping[str, Any]) -> str:
    return f"{mount['url']}/".split("/", 3)[3]


def _purpose(project: str, mount: Mapping[str, Any]) -> str:
    return f"{project} {mount['endpoint']} {mount['url']}"
