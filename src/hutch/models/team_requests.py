"""Requests about projects and tokens."""

from typing import Annotated

from pydantic import Field

from .fields import YEAR, Duration, Name, Request, Size, between, matching
from .team import Role
from .units import format_duration

ProjectName = Annotated[
    str, matching(r"[a-z0-9][a-z0-9_-]{0,62}", "must be up to 63 lower-case letters, digits, '_' and '-'")
]
_Count = Annotated[int, Field(ge=0, le=1_000_000)]


class Quotas(Request):
    """One that is left out stays as it is, and null lifts it."""

    sandboxes: _Count | None = None
    cpus: Annotated[float, Field(ge=0, le=1_000_000)] | None = None
    memory: Size | None = None
    disk: Size | None = None
    pool: _Count | None = None
    tasks: _Count | None = None
    snapshots: Size | None = None
    volumes: Size | None = None
    images: Size | None = None


class SetProject(Request):
    quotas: Quotas = Quotas()
    private_networks: bool | None = None


class CreateToken(Request):
    """It belongs to the caller's `project` unless another is named. With a `ttl` of null it never expires."""

    name: Name
    role: Role = "user"
    project: ProjectName | None = None
    ttl: Annotated[Duration, between(1, 10 * YEAR, format_duration)] | None = 90 * 86400.0
