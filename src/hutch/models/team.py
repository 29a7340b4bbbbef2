"""What the API reports about projects, their tokens, and who has changed what."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

DEFAULT_PROJECT = "default"
Role = Literal["read-only", "user", "admin"]
Resource = Literal["sandboxes", "cpus", "memory", "disk", "pool", "tasks", "snapshots", "volumes", "images"]
IN_BYTES: tuple[Resource, ...] = ("memory", "disk", "snapshots", "volumes", "images")


@dataclass
class ProjectInfo:
    """A resource that is not in `quotas` has none. With `private_networks`, its callers may open private addresses."""

    name: str
    quotas: dict[Resource, float]
    used: dict[Resource, float]
    private_networks: bool
    created_at: datetime


@dataclass
class TokenInfo:
    """Only the answer to its creation has the `token` itself."""

    name: str
    project: str
    role: Role
    created_at: datetime
    expires_at: datetime | None
    token: str | None = None


@dataclass
class AuditEntry:
    """`token` is a name, or null for root on the socket. `targets` are the ids of what it acted on or made."""

    id: int
    occurred_at: datetime
    project: str
    token: str | None
    address: str | None
    interface: str
    action: str
    path: str
    targets: list[str]
    status: int
