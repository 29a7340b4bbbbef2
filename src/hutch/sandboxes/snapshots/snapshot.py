"""A snapshot as the daemon holds it in memory."""

import asyncio
from functools import cached_property

from pydantic import BaseModel

from ...store.snapshots import SnapshotRecord
from ..origin import Guest, Reach, Recipe

# The one file of a files-only snapshot, in the format of `guest.delta`.
DELTA = "delta.tar"


class Contents(BaseModel):
    """A snapshot of memory has a `guest`. One of files alone keeps the sandbox's variables in `env` instead.

    `unflushed` names files that the guest's buckets did not have yet.
    """

    recipe: Recipe
    guest: Guest | None = None
    env: dict[str, str] = {}
    reach: Reach = Reach()
    unflushed: list[str] = []
    checksums: dict[str, str] = {}


class Snapshot:
    def __init__(self, record: SnapshotRecord) -> None:
        self.record, self.info = record, record.info
        # Its files stay for as long as it has users, and are checked once for all that overlap.
        self.users = 0
        self.check: asyncio.Future[None] | None = None

    @cached_property
    def contents(self) -> Contents:
        return Contents.model_validate(self.record.contents)

    @property
    def label(self) -> str:
        return self.info.name or self.info.id
