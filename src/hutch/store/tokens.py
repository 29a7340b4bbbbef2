"""Queries on tokens, of which only hashes are stored."""

import hashlib
from datetime import UTC, datetime

import sqlalchemy as sa

from .schema import tokens


def digest(token: bytes) -> str:
    """A fast hash is enough: a token is 256 random bits, not a password."""
    return hashlib.sha256(token).hexdigest()


def replace(connection: sa.Connection, project: str, name: str, token: bytes) -> None:
    connection.execute(tokens.delete().where(tokens.c.project == project, tokens.c.name == name))
    row = {"project": project, "name": name, "sha256": digest(token), "created_at": datetime.now(UTC)}
    connection.execute(tokens.insert(), row)


def projects_by_digest(connection: sa.Connection) -> dict[str, str]:
    return {row.sha256: row.project for row in connection.execute(tokens.select())}
