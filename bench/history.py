"""Row 15: what a long past costs."""

import contextlib
import json
import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from hutch import Pools, Sandbox, Task

from .baselines import PlainGvisor
from .daemon import another_daemon, hutch
from .figures import Comparison, timed
from .starts import DEFAULT_POOL, SETTLE_SECONDS

_TASK = {"agent": {"kind": "command", "command": "true"}, "metadata": {"labels": {"team": "web"}}}


def invent_a_past(count: int) -> tuple[str, str]:
    """Copies the records of a real sandbox and a real task, in the home's database. Returns the first of each."""
    (sandbox := Sandbox.create(tags={"team": "web"})).destroy()
    (task := Task.submit(_TASK)).wait()
    hutch("shutdown")
    with contextlib.closing(sqlite3.connect(Path(os.environ["HUTCH_HOME"], "hutch.db"))) as database, database:
        database.row_factory = sqlite3.Row

        def copier(table: str, key: str, id: str) -> Callable[..., int | None]:
            row = dict(database.execute(f"SELECT * FROM {table} WHERE {key} = ?", [id]).fetchone())
            insert = f"INSERT INTO {table} VALUES ({', '.join(f':{name}' for name in row)})"
            return lambda **changes: database.execute(insert, row | changes).lastrowid

        sandboxes, tasks = copier("sandboxes", "id", sandbox.id), copier("tasks", "id", task.id)
        tags, events = copier("sandbox_tags", "key", "team"), copier("events", "sandbox", sandbox.id)
        info = json.loads(database.execute("SELECT info FROM tasks").fetchone()[0])
        for number in range(count):
            id, name = secrets.token_hex(8), f"task-{number}"
            tags(sandbox=sandboxes(number=None, id=id, idempotency_key=id))
            events(id=None, sandbox=id)
            events(id=None, sandbox=id, type="destroyed")
            tasks(number=None, uid=id, id=id, name=name, info=json.dumps(info | {"id": id, "name": name}))
    hutch("serve", "--detach")
    return sandbox.id, task.id


def long_past(plain: PlainGvisor, scale: int) -> Iterator[Comparison]:
    def create(*_: str) -> float:
        Pools().set("base", DEFAULT_POOL, wait=True)
        time.sleep(SETTLE_SECONDS)
        took = timed(Sandbox.create)
        Sandbox.list()[0].destroy()
        return took

    def submit(*_: str) -> float:
        time.sleep(SETTLE_SECONDS)
        took = timed(lambda: Task.submit(_TASK))
        Task.list(last=1)[0].wait()
        return took

    measures: dict[str, Callable[[str, str], float]] = {
        "List sandboxes": lambda *_: timed(Sandbox.list),
        "List sandboxes with a tag": lambda *_: timed(lambda: Sandbox.list(tags={"team": "web"})),
        "Get a past sandbox": lambda sandbox, _: timed(lambda: Sandbox.get(sandbox)),
        "Create": create,
        "List the last 100 tasks": lambda *_: timed(lambda: Task.list(last=100)),
        "List running tasks": lambda *_: timed(lambda: Task.list(state="running")),
        "Get a past task": lambda _, task: timed(lambda: Task.get(task)),
        "Submit a task": submit,
    }
    with another_daemon() as short, another_daemon() as long:
        ids = {}
        for home, count in ((short, 100), (long, 100_000 * scale)):
            os.environ["HUTCH_HOME"] = home
            ids[home] = invent_a_past(count)
        for title, measure in measures.items():
            row = Comparison(f"15. {title}, with {100_000 * scale:,} past records", "with 100", 1 / 1.5)
            for _ in range(40 if measure in (create, submit) else 200):
                for home in (short, long):
                    os.environ["HUTCH_HOME"] = home
                    took = measure(*ids[home])
                    row.baseline.append(took) if home == short else row.samples.append({title: took})
            yield row
