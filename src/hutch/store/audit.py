"""Queries on the audit log."""

from datetime import datetime

import sqlalchemy as sa

from ..models.team import AuditEntry
from .schema import audit

_AT_ONCE = 5000


def page(
    connection: sa.Connection, project: str | None, token: str | None, cursor: int | None, limit: int
) -> list[AuditEntry]:
    """Newest first. Without a `project`, of all."""
    wanted = [column == value for column, value in ((audit.c.project, project), (audit.c.token, token)) if value]
    query = audit.select().where(*wanted, *([] if cursor is None else [audit.c.id < cursor]))
    return [AuditEntry(*row) for row in connection.execute(query.order_by(audit.c.id.desc()).limit(limit))]


def forget_some(connection: sa.Connection, before: datetime) -> int:
    """Few enough to hold up no other query."""
    oldest = sa.select(audit.c.id).where(audit.c.occurred_at < before).limit(_AT_ONCE)
    return connection.execute(audit.delete().where(audit.c.id.in_(oldest))).rowcount
