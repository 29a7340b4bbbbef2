"""Queries on secrets, whose values are stored sealed."""

from dataclasses import dataclass

import sqlalchemy as sa

from ..models.records import SecretInfo
from .schema import secrets


@dataclass
class SecretRecord:
    info: SecretInfo
    project: str
    sealed: str


def replace(connection: sa.Connection, record: SecretRecord) -> None:
    remove(connection, record.project, record.info.name)
    connection.execute(secrets.insert(), vars(record.info) | {"project": record.project, "sealed": record.sealed})


def remove(connection: sa.Connection, project: str, name: str) -> None:
    connection.execute(secrets.delete().where(secrets.c.project == project, secrets.c.name == name))


def everything(connection: sa.Connection) -> list[SecretRecord]:
    return [
        SecretRecord(
            SecretInfo(**{name: row[name] for name in SecretInfo.__annotations__}), row["project"], row["sealed"]
        )
        for row in connection.execute(secrets.select()).mappings()
    ]
