"""Finds tasks. There is one object for each, and those with work left are always in memory."""

import json
import weakref
from collections.abc import Iterator, Mapping, Sequence

from ..models.errors import ConflictError, NotFoundError
from ..models.records import to_json
from ..models.tasks import TaskInfo, task_from_json
from ..store import tasks as stored
from ..telemetry.logs import log
from .facilities import Facilities
from .task import WHOLE_TASK, Journal, Task, now


class Registry:
    def __init__(self, facilities: Facilities) -> None:
        self._facilities, self._database = facilities, facilities.database
        self._known: weakref.WeakValueDictionary[tuple[str, str], Task] = weakref.WeakValueDictionary()
        self._unsettled: dict[str, Task] = {}

    def __iter__(self) -> Iterator[Task]:
        """Those with work left, oldest first."""
        self._unsettled = {uid: task for uid, task in self._unsettled.items() if not task.settled}
        return iter(list(self._unsettled.values()))

    async def load(self) -> None:
        for record in await self._database.run(stored.unsettled, self._facilities.node):
            self.task_of(record)

    def task_of(self, record: stored.TaskRecord) -> Task:
        key = record.project, record.id
        if not (task := self._known.get(key)) or task.uid != record.uid:
            task = self._known[key] = Task(_sound(record), self._facilities)
        self.watch(task)
        return task

    def watch(self, task: Task) -> None:
        if not task.settled:
            self._unsettled[task.uid] = task

    async def erase(self, task: Task) -> None:
        await self._database.run(stored.erase, task.uid)
        if self._known.get(key := (task.info.project, task.info.id)) is task:
            del self._known[key]

    async def get(self, project: str, id: str) -> Task | None:
        if task := self._known.get((project, id)):
            return task
        return next(map(self.task_of, await self._database.run(stored.with_id, project, id)), None)

    async def find(self, project: str, reference: str) -> Task:
        """By id, by name (the newest), or by a unique id prefix."""
        if task := self._known.get((project, reference)):
            return task
        records = await self._database.run(stored.matching, project, reference)
        if len(records) > 1:
            raise ConflictError(f"More than one task id starts with {reference!r}; give more of it.")
        if not records:
            raise NotFoundError(f"There is no task {reference!r:.80}.")
        return self.task_of(records[0])

    async def page(
        self,
        project: str,
        states: Sequence[str],
        labels: Mapping[str, str],
        text: str | None,
        cursor: int | None,
        limit: int,
    ) -> tuple[list[TaskInfo], int | None]:
        records, following = await self._database.run(stored.page, project, states, labels, text, cursor, limit)
        infos = [
            task.info if (task := self._unsettled.get(record.uid)) else task_from_json(json.loads(_sound(record).info))
            for record in records
        ]
        return [info for info in infos if not states or info.state in states], following


def _sound(record: stored.TaskRecord) -> stored.TaskRecord:
    """One that cannot be read fails, which frees its sandboxes and holds up no other."""
    try:
        task_from_json(json.loads(record.info))
        Journal.model_validate(json.loads(record.journal))
    except ValueError, TypeError, LookupError:
        log.error("a task's record is damaged", task=record.id)
        why = "Its record is damaged."
        info = TaskInfo(record.id, record.name, record.project, record.node, "pending", "?", record.labels, now())
        if record.settled:
            info.state, info.failure, info.error, info.ended_at = "failed", "internal", why, now()
        journal = Journal(prefix=record.uid, verdicts={WHOLE_TASK: ("internal", why)})
        record.info, record.journal = to_json(info).decode(), journal.model_dump_json()
    return record
