"""Queries on tokens, of which only hashes are stored."""

import hashlib

import sqlalchemy as sa

from ..models.team import TokenInfo
from .schema import tokens

_FIELDS = ("name", "project", "role", "created_at", "expires_at")


def digest(token: bytes) -> str:
    """A fast hash is enough: a token is 256 random bits, not a password."""
    return hashlib.sha256(token).hexdigest()


def replace(connection: sa.Connection, info: TokenInfo, sha256: str) -> None:
    remove(connection, info)
    connection.execute(tokens.insert(), {name: getattr(info, name) for name in _FIELDS} | {"sha256": sha256})


def remove(connection: sa.Connection, info: TokenInfo) -> None:
    connection.execute(tokens.delete().where(tokens.c.project == info.project, tokens.c.name == info.name))


def by_digest(connection: sa.Connection) -> dict[str, TokenInfo]:
    rows = connection.execute(tokens.select().order_by(tokens.c.created_at)).mappings()
    return {row["sha256"]: TokenInfo(*(row[name] for name in _FIELDS)) for row in rows}
