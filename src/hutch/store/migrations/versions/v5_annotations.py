"""What an interface keeps about a sandbox that it made."""

import sqlalchemy as sa
from alembic import op

revision = "5"
down_revision = "4"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("annotations", sa.JSON, nullable=False, server_default="{}"))
