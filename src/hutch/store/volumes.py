"""Queries on volumes."""

from dataclasses import dataclass
from datetime import datetime

import sqlalchemy as sa

from .schema import volumes


@dataclass
class VolumeRecord:
    project: str
    name: str
    id: str
    node: str
    size: int
    created_at: datetime


def insert(connection: sa.Connection, record: VolumeRecord) -> None:
    connection.execute(volumes.insert(), vars(record))


def remove(connection: sa.Connection, id: str) -> None:
    connection.execute(volumes.delete().where(volumes.c.id == id))


def on_node(connection: sa.Connection, node: str) -> list[VolumeRecord]:
    query = volumes.select().where(volumes.c.node == node)
    return [VolumeRecord(**row) for row in connection.execute(query).mappings()]
