"""Projects, tokens' roles, the audit log and the tallies of objectives."""

import sqlalchemy as sa
from alembic import op

revision = "6"
down_revision = "5"


def upgrade() -> None:
    op.add_column("tokens", sa.Column("role", sa.Text, nullable=False, server_default="admin"))
    op.add_column("tokens", sa.Column("expires_at", sa.DateTime(timezone=True)))
    op.create_index("sandboxes_project", "sandboxes", ["project", "number"])
    op.create_index("tasks_project", "tasks", ["project", "number"])
    op.create_table(
        "projects",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("quotas", sa.JSON, nullable=False),
        sa.Column("private_networks", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    )
    op.create_table(
        "audit",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), primary_key=True),
        sa.Column("occurred_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("token", sa.Text),
        sa.Column("address", sa.Text),
        sa.Column("interface", sa.Text, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("path", sa.Text, nullable=False),
        sa.Column("targets", sa.JSON, nullable=False),
        sa.Column("status", sa.Integer, nullable=False),
        sa.Index("audit_project", "project", "id"),
        sa.Index("audit_time", "occurred_at"),
    )
    op.create_table(
        "tallies",
        sa.Column("objective", sa.Text, primary_key=True),
        sa.Column("period", sa.BigInteger, primary_key=True),
        sa.Column("node", sa.Text, primary_key=True),
        sa.Column("good", sa.Double, nullable=False),
        sa.Column("bad", sa.Double, nullable=False),
    )
    op.create_table(
        "backlogs",
        sa.Column("node", sa.Text, primary_key=True),
        sa.Column("delivered", sa.BigInteger, nullable=False),
    )
