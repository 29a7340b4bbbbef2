"""The tables as they are now. Every change needs a migration, and must suit SQLite and PostgreSQL alike."""

from datetime import UTC, datetime

import sqlalchemy as sa


class Instant(sa.TypeDecorator[datetime]):
    """A time in UTC. SQLite keeps no zone."""

    impl = sa.DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: sa.Dialect) -> datetime | None:
        return value.replace(tzinfo=UTC) if value and not value.tzinfo else value


# SQLite counts up only in a column that is declared INTEGER.
Serial = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
NOT_DESTROYED = sa.text("state <> 'destroyed'")
metadata = sa.MetaData()

sandboxes = sa.Table(
    "sandboxes",
    metadata,
    sa.Column("number", Serial, primary_key=True),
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
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("expires_at", Instant),
    sa.Column("lease", sa.Double),
    sa.Column("ended_at", Instant),
    sa.Column("reason", sa.Text),
    sa.Column("console", sa.Text),
    sa.Column("idempotency_key", sa.Text),
    sa.Column("fingerprint", sa.Text, nullable=False),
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
    sa.Column("secrets", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("volumes", sa.JSON, nullable=False, server_default="{}"),
    sa.Column("mounts", sa.JSON, nullable=False, server_default="{}"),
    sa.Column("unflushed", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("mount_keys", sa.JSON, nullable=False, server_default="{}"),
    sa.Column("annotations", sa.JSON, nullable=False, server_default="{}"),
    sa.Index("sandboxes_id", "id", unique=True),
    sa.Index("sandboxes_idempotency", "project", "idempotency_key", unique=True),
    sa.Index("sandboxes_project", "project", "number"),
    sa.Index("sandboxes_name", "project", "name"),
    sa.Index(
        "sandboxes_live_name",
        "project",
        "name",
        unique=True,
        sqlite_where=NOT_DESTROYED,
        postgresql_where=NOT_DESTROYED,
    ),
    sa.Index("sandboxes_live", "project", "number", sqlite_where=NOT_DESTROYED, postgresql_where=NOT_DESTROYED),
)

# The same tags as in `sandboxes`, in a form that an index can search.
sandbox_tags = sa.Table(
    "sandbox_tags",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("value", sa.Text, primary_key=True),
    sa.Column("sandbox", Serial, sa.ForeignKey("sandboxes.number"), primary_key=True),
)

events = sa.Table(
    "events",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("project", sa.Text, nullable=False),
    sa.Column("sandbox", sa.Text, nullable=False),
    sa.Column("occurred_at", Instant, nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("message", sa.Text, nullable=False),
    sa.Index("events_sandbox", "sandbox", "id"),
)

snapshots = sa.Table(
    "snapshots",
    metadata,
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
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("expires_at", Instant),
    sa.Column("deleted_at", Instant),
    sa.Column("contents", sa.JSON),
    sa.Column("idempotency_key", sa.Text),
    sa.Column("fingerprint", sa.Text),
    sa.Index("snapshots_name", "project", "name", unique=True),
)

images = sa.Table(
    "images",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("source", sa.Text, nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("env", sa.JSON, nullable=False),
    sa.Column("workdir", sa.Text, nullable=False),
    sa.Column("user", sa.Text, nullable=False),
    sa.Column("rootfs", sa.Text, nullable=False),
    sa.Column("interpreter", sa.Text, nullable=False),
    sa.Column("config", sa.JSON, nullable=False),
)

# The `image` of a snapshot's pool is `@` and the snapshot's name or id.
pools = sa.Table(
    "pools",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("image", sa.Text, primary_key=True),
    sa.Column("size", sa.Integer, nullable=False),
)

secrets = sa.Table(
    "secrets",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("hosts", sa.JSON, nullable=False),
    sa.Column("headers", sa.JSON, nullable=False),
    sa.Column("placeholder", sa.Text, nullable=False),
    sa.Column("updated_at", Instant, nullable=False),
    sa.Column("sealed", sa.Text, nullable=False),
)

volumes = sa.Table(
    "volumes",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, nullable=False),
    sa.Column("node", sa.Text, nullable=False),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Column("created_at", Instant, nullable=False),
)

# `info` and `journal` are JSON.
tasks = sa.Table(
    "tasks",
    metadata,
    sa.Column("number", Serial, primary_key=True),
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
    sa.Column("prune_at", Instant),
    sa.Column("info", sa.Text, nullable=False),
    sa.Column("journal", sa.Text, nullable=False),
    sa.Index("tasks_uid", "uid", unique=True),
    sa.Index("tasks_id", "project", "id", unique=True),
    sa.Index("tasks_project", "project", "number"),
    sa.Index("tasks_name", "project", "name"),
    sa.Index("tasks_state", "project", "state", "number"),
    sa.Index("tasks_settled", "node", "settled"),
    sa.Index("tasks_pruning", "node", "prune_at"),
)

tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("sha256", sa.Text, nullable=False),
    sa.Column("created_at", Instant, nullable=False),
    sa.Column("role", sa.Text, nullable=False, server_default="admin"),
    sa.Column("expires_at", Instant),
    sa.Index("tokens_sha256", "sha256", unique=True),
)

projects = sa.Table(
    "projects",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("quotas", sa.JSON, nullable=False),
    sa.Column("private_networks", sa.Boolean, nullable=False),
    sa.Column("created_at", Instant, nullable=False),
)

audit = sa.Table(
    "audit",
    metadata,
    sa.Column("id", Serial, primary_key=True),
    sa.Column("occurred_at", Instant, nullable=False),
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

# `period` is the start of five minutes, in Unix time.
tallies = sa.Table(
    "tallies",
    metadata,
    sa.Column("objective", sa.Text, primary_key=True),
    sa.Column("period", sa.BigInteger, primary_key=True),
    sa.Column("node", sa.Text, primary_key=True),
    sa.Column("good", sa.Double, nullable=False),
    sa.Column("bad", sa.Double, nullable=False),
)

# `delivered` is the stamp of the last entry that came from a node's backlog.
backlogs = sa.Table(
    "backlogs",
    metadata,
    sa.Column("node", sa.Text, primary_key=True),
    sa.Column("delivered", sa.BigInteger, nullable=False),
)
