"""Queries on projects."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from ..models.team import Resource
from .schema import projects


@dataclass(frozen=True)
class ProjectRecord:
    name: str
    quotas: dict[Resource, float]
    private_networks: bool
    created_at: datetime


def replace(connection: sa.Connection, record: ProjectRecord) -> None:
    connection.execute(projects.delete().where(projects.c.name == record.name))
    connection.execute(projects.insert(), vars(record))


def everything(connection: sa.Connection) -> list[ProjectRecord]:
    return [ProjectRecord(*row) for row in connection.execute(projects.select())]
