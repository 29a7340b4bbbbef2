"""Secrets and volumes, and what a sandbox has of them and of buckets."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    for column in (
        sa.Column("secrets", sa.JSON, nullable=False, server_default="[]"),
        sa.Column("volumes", sa.JSON, nullable=False, server_default="{}"),
        sa.Column("mounts", sa.JSON, nullable=False, server_default="{}"),
        sa.Column("unflushed", sa.JSON, nullable=False, server_default="[]"),
        sa.Column("mount_keys", sa.JSON, nullable=False, server_default="{}"),
    ):
        op.add_column("sandboxes", column)

    op.create_table(
        "secrets",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("hosts", sa.JSON, nullable=False),
        sa.Column("headers", sa.JSON, nullable=False),
        sa.Column("placeholder", sa.Text, nullable=False),
        sa.Column("updated_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("sealed", sa.Text, nullable=False),
    )

    op.create_table(
        "volumes",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    )
