"""Queries on sandboxes and their events."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from ..models.errors import ConflictError
from ..models.records import Event, SandboxInfo
from .schema import NOT_DESTROYED, events, sandbox_tags, sandboxes

_INSERT_SANDBOX, _INSERT_TAG, _INSERT_EVENT = sandboxes.insert(), sandbox_tags.insert(), events.insert()
_UPDATE = sandboxes.update().where(sandboxes.c.id == sa.bindparam("target"))
_NEWEST_FIRST = sandboxes.select().order_by(sandboxes.c.number.desc())


class KeyUsed(ConflictError):
    """Another record has the same idempotency key."""


@dataclass
class SandboxRecord:
    """`fingerprint` is a hash of the request, to tell a retry from a reuse of `idempotency_key`.

    `paused_in` is the snapshot that holds it while it is paused, and `restore_key` the key of its last restore.
    `env` is kept only if it started from a snapshot, since a restore to that one would lose it. `mount_keys`
    are sealed, and by path. `annotations` are kept for the interface that made it, under that one's name.
    """

    info: SandboxInfo
    machine: str
    idempotency_key: str | None
    fingerprint: str
    paused_in: str | None = None
    restore_key: str | None = None
    env: dict[str, str] | None = None
    mount_keys: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, Any] = field(default_factory=dict)


def insert(connection: sa.Connection, record: SandboxRecord, message: str) -> None:
    info = record.info
    row = vars(info) | {name: value for name, value in vars(record).items() if name != "info"}
    try:
        number = connection.execute(_INSERT_SANDBOX, row).inserted_primary_key[0]  # type: ignore[index]
    except sa.exc.IntegrityError as error:
        raise KeyUsed from error
    if info.tags:
        owner = {"project": info.project, "sandbox": number}
        connection.execute(_INSERT_TAG, [owner | {"key": key, "value": value} for key, value in info.tags.items()])
    add_event(connection, info, "created", message)


def erase(connection: sa.Connection, info: SandboxInfo) -> None:
    """Takes back the record of a create that did not succeed."""
    number = sa.select(sandboxes.c.number).where(sandboxes.c.id == info.id).scalar_subquery()
    connection.execute(sandbox_tags.delete().where(sandbox_tags.c.sandbox == number))
    connection.execute(events.delete().where(events.c.sandbox == info.id))
    connection.execute(sandboxes.delete().where(sandboxes.c.id == info.id))


def update(
    connection: sa.Connection, info: SandboxInfo, changes: dict[str, Any], event: tuple[str, str] | None
) -> None:
    connection.execute(_UPDATE, {"target": info.id, **changes})
    if event:
        add_event(connection, info, *event)


def add_event(connection: sa.Connection, info: SandboxInfo, type: str, message: str) -> None:
    row = {"project": info.project, "sandbox": info.id, "type": type, "message": message}
    connection.execute(_INSERT_EVENT, row | {"occurred_at": datetime.now(UTC)})


def add_reported(connection: sa.Connection, reports: list[tuple[datetime, str, str, str]]) -> None:
    """Each has its time, sandbox, type and message. Those of a create that was taken back are dropped."""
    query = sa.select(sandboxes.c.id, sandboxes.c.project).where(sandboxes.c.id.in_({report[1] for report in reports}))
    projects = {row.id: row.project for row in connection.execute(query)}
    rows = [
        {"occurred_at": at, "project": projects[sandbox], "sandbox": sandbox, "type": type, "message": message}
        for at, sandbox, type, message in reports
        if sandbox in projects
    ]
    if rows:
        connection.execute(_INSERT_EVENT, rows)


def with_keys(connection: sa.Connection, project: str, keys: list[str]) -> list[SandboxRecord]:
    """In the order of the keys."""
    query = sandboxes.select().where(sandboxes.c.project == project, sandboxes.c.idempotency_key.in_(keys))
    found = {row["idempotency_key"]: _record(row) for row in connection.execute(query).mappings()}
    return [found[key] for key in keys if key in found]


def matching(connection: sa.Connection, project: str, name: str, prefix: str | None) -> list[SandboxRecord]:
    """The newest sandbox called `name`, or else up to two whose ids start with `prefix`."""
    queries = [_NEWEST_FIRST.where(sandboxes.c.project == project, sandboxes.c.name == name).limit(1)]
    if prefix:
        # A range rather than LIKE, so that it uses the index. Ids are hexadecimal.
        starting = sandboxes.c.id.between(prefix, prefix + "g")
        queries.append(sandboxes.select().where(_of(project), starting).limit(2))
    for query in queries:
        if found := [_record(row) for row in connection.execute(query).mappings()]:
            return found
    return []


def on_node(connection: sa.Connection, node: str) -> list[SandboxRecord]:
    """Those that are not destroyed."""
    query = sandboxes.select().where(NOT_DESTROYED, sandboxes.c.node == node)
    return [_record(row) for row in connection.execute(query).mappings()]


def page(
    connection: sa.Connection, project: str, tags: Mapping[str, str], destroyed: bool, cursor: int | None, limit: int
) -> tuple[list[SandboxInfo], int | None]:
    """Newest first, and the cursor of the next page."""
    live = sa.select(sandboxes.c.number).where(NOT_DESTROYED, _of(project)).correlate(None)
    query = _NEWEST_FIRST.where(sandboxes.c.project == project if destroyed else sandboxes.c.number.in_(live))
    query = query.limit(limit + 1)
    if cursor is not None:
        query = query.where(sandboxes.c.number < cursor)
    for key, value in tags.items():
        tag = sandbox_tags.c
        query = query.where(
            sa.exists().where(
                tag.project == project, tag.key == key, tag.value == value, tag.sandbox == sandboxes.c.number
            )
        )
    rows = connection.execute(query).mappings().all()
    return [_record(row).info for row in rows[:limit]], rows[limit - 1]["number"] if len(rows) > limit else None


def history(
    connection: sa.Connection,
    project: str,
    sandbox: str | None,
    cursor: int | None,
    limit: int,
    type: str | None,
    newest_first: bool,
) -> list[Event]:
    query = sa.select(*(events.c[each.name] for each in fields(Event)))
    query = (
        query.where(events.c.project == project)
        .order_by(events.c.id.desc() if newest_first else events.c.id)
        .limit(limit)
    )
    if cursor is not None:
        query = query.where(events.c.id < cursor if newest_first else events.c.id > cursor)
    if type:
        query = query.where(events.c.type == type)
    if sandbox:
        query = query.where(events.c.sandbox == sandbox)
    return [Event(*row) for row in connection.execute(query)]


def _of(project: str) -> sa.ColumnElement[bool]:
    """Kept from the project's index. SQLite takes a project to have few rows, and would read all of its past."""
    return sandboxes.c.project + "" == project


def _record(row: sa.RowMapping) -> SandboxRecord:
    info = SandboxInfo(**{name: row[name] for name in SandboxInfo.__annotations__})
    return SandboxRecord(info, **{name: row[name] for name in SandboxRecord.__annotations__ if name != "info"})


def last_resumed(connection: sa.Connection, sandbox: str) -> datetime | None:
    query = sa.select(sa.func.max(events.c.occurred_at)).where(events.c.sandbox == sandbox, events.c.type == "resumed")
    found: datetime | None = connection.scalar(query)
    return found
