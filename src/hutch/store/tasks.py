"""Queries on tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

import sqlalchemy as sa

from .schema import tasks

_INSERT = tasks.insert()
_UPDATE = tasks.update().where(tasks.c.uid == sa.bindparam("target"))


@dataclass
class TaskRecord:
    """`uid` is never used again, as an id may be. `manifest` is sealed. `settled` says that no work on it is left."""

    uid: str
    id: str
    project: str
    node: str
    name: str | None
    labels: dict[str, str]
    manifest: str
    fingerprint: str
    state: str
    settled: bool
    prune_at: datetime | None
    info: str
    journal: str


def insert(connection: sa.Connection, record: TaskRecord) -> None:
    connection.execute(_INSERT, vars(record))


def update(connection: sa.Connection, uid: str, changes: Mapping[str, Any]) -> None:
    connection.execute(_UPDATE, {"target": uid, **changes})


def erase(connection: sa.Connection, uid: str) -> None:
    connection.execute(tasks.delete().where(tasks.c.uid == uid))


def with_id(connection: sa.Connection, project: str, id: str) -> list[TaskRecord]:
    return _records(connection, tasks.select().where(tasks.c.project == project, tasks.c.id == id))


def matching(connection: sa.Connection, project: str, reference: str) -> list[TaskRecord]:
    """The one with that id, or else the newest with that name, or else up to two whose ids start so."""
    own = tasks.select().where(tasks.c.project == project)
    named = own.where(tasks.c.name == reference).order_by(tasks.c.number.desc()).limit(1)
    starting = own.where(tasks.c.id.between(reference, reference + "\x7f")).limit(2 if len(reference) >= 4 else 0)
    return with_id(connection, project, reference) or _records(connection, named) or _records(connection, starting)


def unsettled(connection: sa.Connection, node: str) -> list[TaskRecord]:
    """Oldest first."""
    return _records(connection, tasks.select().where(tasks.c.node == node, ~tasks.c.settled).order_by(tasks.c.number))


def due_for_pruning(connection: sa.Connection, node: str, now: datetime, after: str = "") -> list[TaskRecord]:
    """The next few whose uids come `after` that. Adding to the uid keeps its index from being chosen."""
    due = tasks.select().where(tasks.c.node == node, tasks.c.prune_at <= now, tasks.c.uid + "" > after)
    return _records(connection, due.order_by(tasks.c.uid + "").limit(100))


def next_pruning(connection: sa.Connection, node: str) -> datetime | None:
    soonest: datetime | None = connection.scalar(sa.select(sa.func.min(tasks.c.prune_at)).where(tasks.c.node == node))
    return soonest


def uids(connection: sa.Connection) -> set[str]:
    return set(connection.scalars(sa.select(tasks.c.uid)))


def page(
    connection: sa.Connection,
    project: str,
    states: Sequence[str],
    labels: Mapping[str, str],
    text: str | None,
    cursor: int | None,
    limit: int,
) -> tuple[list[TaskRecord], int | None]:
    """Newest first, without their manifests, and the cursor of the next page."""
    columns = [sa.literal("").label("manifest") if column.name == "manifest" else column for column in tasks.c]
    query = sa.select(*columns).where(tasks.c.project == project).order_by(tasks.c.number.desc()).limit(limit + 1)
    query = query.where(*(tasks.c.labels[key].as_string() == value for key, value in labels.items()))
    if text:
        query = query.where(sa.or_(*(each.icontains(text, autoescape=True) for each in (tasks.c.id, tasks.c.name))))
    if cursor is not None:
        query = query.where(tasks.c.number < cursor)
    # Asked for several states at once, SQLite does not use their index.
    queries = [query.where(tasks.c.state == state) for state in set(states)] or [query]
    rows = sorted(
        (row for each in queries for row in connection.execute(each).mappings()), key=lambda row: -row["number"]
    )
    return [_record(row) for row in rows[:limit]], rows[limit - 1]["number"] if len(rows) > limit else None


def _records(connection: sa.Connection, query: sa.Select[Any]) -> list[TaskRecord]:
    return [_record(row) for row in connection.execute(query).mappings()]


def _record(row: sa.RowMapping) -> TaskRecord:
    return TaskRecord(**{name: row[name] for name in TaskRecord.__annotations__})
