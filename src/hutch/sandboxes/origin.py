"""What a machine starts from."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import ceil
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ..host.config import Limits
from ..images.catalog import Settings
from ..models.access import READ_ONLY
from ..models.errors import ConflictError
from ..models.fields import RuntimeName
from ..models.records import Network, SnapshotInfo
from ..models.units import format_size
from ..runtimes.interface import Shape


class Attachment(BaseModel):
    id: str
    name: str
    read_only: bool


class Recipe(BaseModel):
    """`rootfs` and `runtime` name parts. `volumes` are by path. Only a microVM has a `shape`."""

    rootfs: str
    kind: RuntimeName = "gvisor"
    runtime: str
    build: str
    emulated: bool = False
    shape: Shape | None = None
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
    memory in use, `heap` the runtime's part of that, and `stored` its disk in use. It had `volumes` at those paths.
    """

    key: str
    busy: bool
    bound: list[str]
    addresses: list[str]
    limits: Limits
    held: int
    stored: int
    heap: int
    volumes: list[str] = []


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


def check_fit(origin: Origin, runtime: str | None, memory: int | None, disk: int | None, cpus: float | None) -> None:
    """Raises unless its guest, if it has one, can go on with those. What is None stays as it was."""
    if not (guest := origin.guest):
        return
    advice = "A snapshot from `hutch snapshot create --files-only` starts on any runtime, with any limits."
    if runtime not in (None, origin.recipe.kind):
        saved = f"The snapshot's memory was saved on {origin.recipe.kind}"
        raise ConflictError(f"{saved}, and cannot run on {runtime}. {advice}")
    if (shape := origin.recipe.shape) and (cpus or 0) > (most := max(shape.cpus, ceil(guest.limits.cpus))):
        raise ConflictError(f"It has processors for {most} cpus, which a microVM keeps. {advice}")
    for what, limit, used, before in (
        ("memory", memory or guest.limits.memory, guest.held, guest.limits.memory),
        ("disk", disk or guest.limits.disk, guest.stored, guest.limits.disk),
    ):
        if origin.recipe.shape and limit != before:
            kept = f"It has {format_size(before)} of {what}, which a microVM keeps"
            raise ConflictError(f"{kept}, so it cannot run with {format_size(limit)}. {advice}")
        if limit < min(used, before):
            raise ConflictError(
                f"It has {format_size(used)} of {what} in use, more than the limit of {format_size(limit)}."
            )
