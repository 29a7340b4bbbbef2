"""Queries on images."""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from ..models.records import ImageInfo
from .schema import images


@dataclass
class ImageRecord:
    """`rootfs` names a part, and `interpreter` the agent's Python in it. `config` is what a Dockerfile inherits."""

    info: ImageInfo
    project: str
    rootfs: str
    interpreter: str
    config: dict[str, Any]


def replace(connection: sa.Connection, record: ImageRecord) -> None:
    remove(connection, record.project, record.info.name)
    connection.execute(images.insert(), vars(record.info) | {n: v for n, v in vars(record).items() if n != "info"})


def remove(connection: sa.Connection, project: str, name: str) -> None:
    connection.execute(images.delete().where(images.c.project == project, images.c.name == name))


def everything(connection: sa.Connection) -> list[ImageRecord]:
    return [
        ImageRecord(
            ImageInfo(**{name: row[name] for name in ImageInfo.__annotations__}),
            *(row[name] for name in ("project", "rootfs", "interpreter", "config")),
        )
        for row in connection.execute(images.select().order_by(images.c.created_at)).mappings()
    ]
