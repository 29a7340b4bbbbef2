"""The one module that knows DBOS. Everything here blocks, and runs in threads: DBOS keeps off the daemon's loop."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterable
from pathlib import Path

from dbos import DBOS, DBOSClient, DBOSConfig, DBOSPortableJSONSerializer, SetWorkflowID

from ..telemetry.logs import log

# Never changed: a workflow is recovered only by its own version. DBOS.patch guards a change to the steps.
_VERSION = "1"
_NAME = "hutch"
_STEPS = ("stage", "provision", "run", "complete", "notify")
_UNFINISHED = ("ENQUEUED", "PENDING")
_POLL_SECONDS = 5.0


class Workflows:
    """`take` runs a step, given the task's uid, its round and the step's name. `running` brackets a whole workflow."""

    def __init__(
        self,
        path: Path,
        node: str,
        take: Callable[[str, int, str], None],
        running: Callable[[str], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._path, self._node, self._queue = path, node, f"tasks-{node}"
        DBOS.destroy(destroy_registry=True)
        steps = {name: DBOS.step(name=name)(lambda uid, round, name=name: take(uid, round, name)) for name in _STEPS}

        @DBOS.workflow(name="task", max_recovery_attempts=None)
        def workflow(uid: str, round: int) -> None:
            with running(uid):
                for step in steps.values():
                    step(uid, round)

        self._workflow = workflow

    def launch(self) -> None:
        """A task's record says all that its workflow does, so a damaged database is simply made anew."""
        try:
            self._check()
        except sqlite3.OperationalError:  # Such as a full disk, which is no damage.
            raise
        except sqlite3.DatabaseError as error:
            log.error("the database of workflows is damaged, and is made anew", error=str(error))
            for suffix in ("-wal", "-shm", ""):
                Path(f"{self._path}{suffix}").unlink(missing_ok=True)
            self._check()
        url = f"sqlite:///{self._path}"
        config: DBOSConfig = {
            "name": _NAME,
            "system_database_url": url,
            "application_version": _VERSION,
            "executor_id": self._node,
            "serializer": DBOSPortableJSONSerializer(),
            "log_level": "CRITICAL",
        }
        DBOS(config=config)
        # A queue that is registered after the launch is noticed only a second later.
        DBOS.migrate(url)
        client = DBOSClient(system_database_url=url)
        try:
            client.register_queue(self._queue, polling_interval_sec=_POLL_SECONDS, application_name=_NAME)
        finally:
            client.destroy()
        DBOS.listen_queues([self._queue])
        DBOS.launch()

    def enqueue(self, rounds: Iterable[tuple[str, int]]) -> None:
        """Doing it again changes nothing."""
        for uid, round in rounds:
            with SetWorkflowID(f"{uid}-{round}"):
                DBOS.enqueue_workflow(self._queue, self._workflow, uid, round)
        DBOS.wake_queue(self._queue)

    def prune(self) -> None:
        """DBOS keeps its history for ever, and nothing here reads it."""
        found = DBOS.list_workflows(load_input=False, load_output=False)
        if finished := [each.workflow_id for each in found if each.status not in _UNFINISHED]:
            DBOS.delete_workflows(finished[:500])

    def close(self) -> None:
        DBOS.destroy(destroy_registry=True)

    def _check(self) -> None:
        self._path.touch(0o600)
        with contextlib.closing(sqlite3.connect(self._path)) as database:
            database.execute("PRAGMA journal_mode=WAL")
            if (found := database.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise sqlite3.DatabaseError(found)
