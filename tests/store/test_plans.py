"""SQLite chooses its indexes with no knowledge of the data. These count its steps, so that none reads all the past."""

from datetime import UTC, datetime

import pytest
import sqlalchemy as sa

from hutch.store import audit, sandboxes, tasks
from hutch.store.database import migrate
from hutch.store.schema import metadata

PAST, NOW = 3000, datetime.now(UTC)
FILLERS = {str: "a", int: 0, float: 0, bool: True, dict: {}}
QUERIES = {
    "live sandboxes": (sandboxes.page, "a", {}, False, None, 100),
    "their next page": (sandboxes.page, "a", {}, False, PAST, 100),
    "those with a tag": (sandboxes.page, "a", {"a": "a"}, False, None, 100),
    "a sandbox": (sandboxes.matching, "a", "ffff", "ffff"),
    "those of a node": (sandboxes.on_node, "a"),
    "those of a retry": (sandboxes.with_keys, "a", ["x", "y"]),
    "a sandbox's events": (sandboxes.history, "a", "ffff", None, 100, "refused", True),
    "its last resume": (sandboxes.last_resumed, "ffff"),
    "a task": (tasks.matching, "a", "ffff"),
    "running tasks": (tasks.page, "a", ["running"], {}, None, None, 100),
    "unfinished tasks": (tasks.page, "a", ["pending", "staging", "running"], {}, None, PAST, 100),
    "unsettled tasks": (tasks.unsettled, "a"),
    "tasks to prune": (tasks.due_for_pruning, "a", NOW),
    "when that is": (tasks.next_pruning, "a"),
    "another project's audit log": (audit.page, "b", None, None, 100),
}


@pytest.fixture(scope="module")
def connection():
    with (engine := sa.create_engine("sqlite://")).begin() as connection:
        migrate(connection)
        for table in map(metadata.tables.get, ("sandboxes", "events", "tasks", "audit")):
            needed = [each for each in table.c if not (each.nullable or each.primary_key)]
            row = {each.name: filler(each.type) for each in needed} | {"state": "destroyed"}
            distinct = [each.name for each in needed if each.name in ("id", "uid", "sandbox")]
            connection.execute(table.insert(), [row | dict.fromkeys(distinct, str(n)) for n in range(PAST)])
        yield connection
    engine.dispose()


def filler(kind):
    return NOW if isinstance(kind, sa.TypeDecorator) else FILLERS.get(kind.python_type, {})


@pytest.mark.parametrize("name", QUERIES)
def test_a_long_past_is_not_read(connection, name):
    (query, *arguments), steps = QUERIES[name], []
    connection.connection.driver_connection.set_progress_handler(lambda: steps.append(1), 1)
    query(connection, *arguments)
    assert len(steps) < PAST
