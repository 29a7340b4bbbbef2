"""Sandboxes, their tags and events, pools and tokens."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
    live = sa.text("state <> 'destroyed'")
    op.create_table(
        "sandboxes",
        sa.Column("number", serial, primary_key=True),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("machine", sa.Text, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("image", sa.Text, nullable=False),
        sa.Column("runtime", sa.Text, nullable=False),
        sa.Column("network", sa.JSON, nullable=False),
        sa.Column("cpus", sa.Double, nullable=False),
        sa.Column("memory", sa.BigInteger, nullable=False),
        sa.Column("disk", sa.BigInteger, nullable=False),
        sa.Column("processes", sa.Integer, nullable=False),
        sa.Column("tags", sa.JSON, nullable=False),
        sa.Column("warm", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("expires_at", sa.DateTime(timezone=True)),
        sa.Column("lease", sa.Double),
        sa.Column("ended_at", sa.DateTime(timezone=True)),
        sa.Column("reason", sa.Text),
        sa.Column("console", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Index("sandboxes_id", "id", unique=True),
        sa.Index("sandboxes_idempotency", "project", "idempotency_key", unique=True),
        sa.Index("sandboxes_name", "project", "name"),
        sa.Index("sandboxes_live_name", "project", "name", unique=True, sqlite_where=live, postgresql_where=live),
        sa.Index("sandboxes_live", "project", "number", sqlite_where=live, postgresql_where=live),
    )

    op.create_table(
        "sandbox_tags",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("key", sa.Text, primary_key=True),
        sa.Column("value", sa.Text, primary_key=True),
        sa.Column("sandbox", serial, sa.ForeignKey("sandboxes.number"), primary_key=True),
    )

    op.create_table(
        "events",
        sa.Column("id", serial, primary_key=True),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("sandbox", sa.Text, nullable=False),
        sa.Column("occurred_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("message", sa.Text, nullable=False),
        sa.Index("events_sandbox", "sandbox", "id"),
    )

    op.create_table(
        "pools",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("image", sa.Text, primary_key=True),
        sa.Column("size", sa.Integer, nullable=False),
    )

    op.create_table(
        "tokens",
        sa.Column("project", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Index("tokens_sha256", "sha256", unique=True),
    )
