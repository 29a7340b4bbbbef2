"""What a machine starts from."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from ..host.config import Limits
from ..images.catalog import Settings
from ..models.records import SnapshotInfo


class Recipe(BaseModel):
    """`rootfs` and `runtime` name parts."""

    rootfs: str
    runtime: str
    build: str
    settings: Settings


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

    With a `state`, which is a directory, the machine goes on as the `guest` that was saved there.
    """

    image: str
    recipe: Recipe
    edition: str
    opened: Callable[[], contextlib.AbstractAsyncContextManager[object]] = contextlib.nullcontext
    snapshot: SnapshotInfo | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    state: Path | None = None
    guest: Guest | None = None
