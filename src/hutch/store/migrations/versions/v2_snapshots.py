"""Snapshots and images, and what a sandbox needs to be paused, forked and restored."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    for column in (
        sa.Column("workdir", sa.Text, nullable=False, server_default="/workspace"),
        sa.Column("user", sa.Text, nullable=False, server_default="root"),
        sa.Column("ttl", sa.Double),
        sa.Column("on_expiry", sa.Text, nullable=False, server_default="destroy"),
        sa.Column("idle_pause", sa.Double),
        sa.Column("paused_by", sa.Text),
        sa.Column("snapshot", sa.Text),
        sa.Column("forked_from", sa.Text),
        sa.Column("head", sa.Text),
        sa.Column("generation", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("paused_in", sa.Text),
        sa.Column("restore_key", sa.Text),
        sa.Column("env", sa.JSON),
    ):
        op.add_column("sandboxes", column)

    op.create_table(
        "snapshots",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("sandbox", sa.Text, nullable=False),
        sa.Column("parent", sa.Text),
        sa.Column("taken_by", sa.Text, nullable=False),
        sa.Column("files_only", sa.Boolean, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("image", sa.Text, nullable=False),
        sa.Column("runtime", sa.Text, nullable=False),
        sa.Column("cpus", sa.Double, nullable=False),
        sa.Column("memory", sa.BigInteger, nullable=False),
        sa.Column("disk", sa.BigInteger, nullable=False),
        sa.Column("processes", sa.Integer, nullable=False),
        sa.Column("tags", sa.JSON, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True)),
        sa.Column("deleted_at", sa.DateTime(timezone=True)),
        sa.Column("contents", sa.JSON),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("fingerprint", sa.Text),
        sa.Index("snapshots_name", "project", "name", unique=True),
    )

    op.create_table(
        "images",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("size", sa.BigInteger, nullable=False),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("env", sa.JSON, nullable=False),
        sa.Column("workdir", sa.Text, nullable=False),
        sa.Column("user", sa.Text, nullable=False),
        sa.Column("rootfs", sa.Text, nullable=False),
        sa.Column("interpreter", sa.Text, nullable=False),
        sa.Column("config", sa.JSON, nullable=False),
    )
