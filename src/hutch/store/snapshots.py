"""Queries on snapshots."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ..models.records import SnapshotInfo
from .schema import snapshots

_INSERT = snapshots.insert()
_UPDATE = snapshots.update().where(snapshots.c.id == sa.bindparam("target"))


@dataclass
class SnapshotRecord:
    """`contents` is what it takes to use the snapshot, and is None once that has been deleted."""

    info: SnapshotInfo
    contents: dict[str, Any] | None
    idempotency_key: str | None = None
    fingerprint: str | None = None


def insert(connection: sa.Connection, record: SnapshotRecord) -> None:
    connection.execute(_INSERT, vars(record.info) | {name: v for name, v in vars(record).items() if name != "info"})


def update(connection: sa.Connection, id: str, changes: dict[str, Any]) -> None:
    connection.execute(_UPDATE, {"target": id, **changes})


def erase(connection: sa.Connection, ids: Iterable[str]) -> None:
    for id in ids:
        connection.execute(snapshots.delete().where(snapshots.c.id == id))


def on_node(connection: sa.Connection, node: str) -> list[SnapshotRecord]:
    """Oldest first."""
    query = snapshots.select().where(snapshots.c.node == node).order_by(snapshots.c.created_at)
    return [
        SnapshotRecord(
            SnapshotInfo(**{name: row[name] for name in SnapshotInfo.__annotations__}),
            *(row[name] for name in ("contents", "idempotency_key", "fingerprint")),
        )
        for row in connection.execute(query).mappings()
    ]
