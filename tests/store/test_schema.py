import io

import pytest
import sqlalchemy as sa
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.operations import Operations

from hutch.models.errors import HostError
from hutch.store.database import Database
from hutch.store.migrations.versions import v1_sandboxes, v2_snapshots, v3_access, v4_tasks, v5_annotations, v6_teams
from hutch.store.sandboxes import on_node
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
        v3_access.upgrade()
        v4_tasks.upgrade()
        v5_annotations.upgrade()
        v6_teams.upgrade()
    assert "number BIGSERIAL" in script.getvalue()
    assert "(project, name) WHERE state <> 'destroyed'" in script.getvalue()


def test_a_database_from_a_newer_release_is_left_alone(tmp_path):
    Database(tmp_path / "db").close()
    with sa.create_engine(f"sqlite:///{tmp_path}/db").begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '999'")
    with pytest.raises(HostError, match="newer Hutch"):
        Database(tmp_path / "db")


def test_a_sandbox_of_the_first_schema_still_opens(tmp_path):
    engine, config = sa.create_engine(f"sqlite:///{tmp_path}/db"), Config()
    config.set_main_option("script_location", "hutch.store:migrations")
    with engine.begin() as config.attributes["connection"]:
        command.upgrade(config, "1")
        config.attributes["connection"].exec_driver_sql(
            "INSERT INTO sandboxes (id, project, node, machine, state, image, runtime, network, cpus, memory, disk,"
            " processes, tags, warm, created_at, fingerprint) VALUES ('a', 'p', 'n', 'm', 'failed', 'base', 'gvisor',"
            " '\"none\"', 1, 2, 3, 4, '{}', 0, '2027-01-01 00:00:00', '')"
        )
    Database(tmp_path / "db").close()
    with engine.connect() as connection:
        (record,) = on_node(connection, "n")
    assert (record.info.id, record.info.workdir, record.info.generation, record.paused_in) == (
        "a",
        "/workspace",
        0,
        None,
    )
    assert (record.info.network, record.info.secrets, record.info.volumes, record.mount_keys) == ("none", [], {}, {})
