"""What a machine starts from."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..host.config import Limits
from ..images.catalog import Settings
from ..models.access import READ_ONLY
from ..models.errors import ConflictError
from ..models.records import Network, SnapshotInfo


class Attachment(BaseModel):
    id: str
    name: str
    read_only: bool


class Recipe(BaseModel):
    """`rootfs` and `runtime` name parts. `volumes` are by path."""

    rootfs: str
    runtime: str
    build: str
    settings: Settings
    volumes: dict[str, Attachment] = {}


class Reach(BaseModel):
    """What a sandbox could reach when it was saved, as its record had it."""

    network: Network = "none"
    secrets: list[str] = []
    mounts: dict[str, dict[str, Any]] = {}
    mount_keys: dict[str, str] = {}


class Guest(BaseModel):
    """How a guest stood when it was saved.

    `bound` are the addresses that its agent saw sockets bound to, and `addresses` all that it had. `held` is its
    memory in use, `heap` the runtime's part of that, and `stored` its disk in use.
    """

    key: str
    busy: bool
    bound: list[str]
    addresses: list[str]
    limits: Limits
    held: int
    stored: int
    heap: int


@dataclass(frozen=True)
class Origin:
    """Two machines of one `edition` are alike. Their files are there, and sound, for as long as it is `opened`.

    With a `state`, which is a directory, the machine goes on as the `guest` that was saved there. Without an
    edition it is one of a kind, which no pool or spare can be ready for.
    """

    image: str
    recipe: Recipe
    edition: str
    opened: Callable[[], contextlib.AbstractAsyncContextManager[object]] = contextlib.nullcontext
    snapshot: SnapshotInfo | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    state: Path | None = None
    guest: Guest | None = None
    reach: Reach | None = None


def as_written(origin: Origin) -> dict[str, str]:
    """Its volumes, in the form that requests have."""
    return {path: each.name + READ_ONLY * each.read_only for path, each in origin.recipe.volumes.items()}


def refuse_second_writer(volumes: Iterable[str], what: str) -> None:
    """For whatever would run a copy beside the original."""
    if written := [text for text in volumes if not text.endswith(READ_ONLY)]:
        raise ConflictError(f"{what} would be a second writer of volume {written[0]}. Only read-only ones are shared.")
