"""Tasks."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"


def upgrade() -> None:
    op.create_table(
        "tasks",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("uid", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("node", sa.Text, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("manifest", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.Text, nullable=False),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("settled", sa.Boolean, nullable=False),
        sa.Column("prune_at", sa.DateTime(timezone=True)),
        sa.Column("info", sa.Text, nullable=False),
        sa.Column("journal", sa.Text, nullable=False),
        sa.Index("tasks_uid", "uid", unique=True),
        sa.Index("tasks_id", "project", "id", unique=True),
        sa.Index("tasks_name", "project", "name"),
        sa.Index("tasks_state", "project", "state", "number"),
        sa.Index("tasks_settled", "node", "settled"),
        sa.Index("tasks_pruning", "node", "prune_at"),
    )
