"""Queries on the sizes of pools."""

import sqlalchemy as sa

from .schema import pools


def sizes(connection: sa.Connection) -> dict[tuple[str, str], int]:
    return {(row.project, row.image): row.size for row in connection.execute(pools.select())}


def remove(connection: sa.Connection, project: str, image: str) -> None:
    connection.execute(pools.delete().where(pools.c.project == project, pools.c.image == image))


def set_size(connection: sa.Connection, project: str, image: str, size: int) -> None:
    remove(connection, project, image)
    connection.execute(pools.insert(), {"project": project, "image": image, "size": size})
