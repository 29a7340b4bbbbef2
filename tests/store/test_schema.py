import io

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.operations import Operations

from hutch.models.errors import HostError
from hutch.store.database import Database
from hutch.store.migrations.versions import v1_sandboxes, v2_snapshots
from hutch.store.schema import metadata


def test_the_migrations_make_the_schema(tmp_path):
    Database(tmp_path / "db").close()
    with sa.create_engine(f"sqlite:///{tmp_path}/db").connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_the_schema_suits_postgresql():
    script = io.StringIO()
    context = MigrationContext.configure(dialect_name="postgresql", opts={"as_sql": True, "output_buffer": script})
    with Operations.context(context):
        v1_sandboxes.upgrade()
        v2_snapshots.upgrade()
    assert "number BIGSERIAL" in script.getvalue()
    assert "(project, name) WHERE state <> 'destroyed'" in script.getvalue()


def test_a_database_from_a_newer_release_is_left_alone(tmp_path):
    Database(tmp_path / "db").close()
    with sa.create_engine(f"sqlite:///{tmp_path}/db").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(HostError, match="newer Hutch"):
        Database(tmp_path / "db")
