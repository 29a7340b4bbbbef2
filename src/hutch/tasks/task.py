"""A task as the daemon holds it in memory, and how that is made durable."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import count
from typing import Any

from pydantic import BaseModel

from ..models.errors import UnavailableError
from ..models.manifest import Manifest
from ..models.records import to_json
from ..models.tasks import FailureKind, Stage, TaskInfo, TaskState, task_from_json
from ..models.units import format_duration
from ..store import tasks as stored
from ..telemetry.logs import log
from ..wire import end
from .facilities import Facilities
from .failure import Failure
from .log import Log
from .news import News
from .reporting import OVERDUE, Reporter
from .retries import delay

# In place of an attempt's number.
type Deadline = tuple[float, Failure]
WHOLE_TASK = 0


class Change(BaseModel):
    """What makes a commit of a patch. It never varies, so neither does the commit's hash."""

    message: str
    time: int


class Journal(BaseModel):
    """What a task needs to go on after a crash, besides what it reports. The mappings are by attempt.

    `prefix` starts the ids of its processes. `round` counts its workflows. `verdicts` are reasons to stop.
    `restored` has the offset in the agent's output for a sandbox that comes from a checkpoint. `losses` are those
    since the last checkpoint. `inherited` goes with the patches of the tasks that it starts from. `stage_began` is
    when it entered its state. `checkpoint` is another task's, which it was asked to start from.
    """

    prefix: str
    round: int = 0
    needs: list[str] = []
    verdicts: dict[int, tuple[FailureKind, str]] = {}
    stage_began: float = 0
    inherited: list[Change] = []
    checkpoint: str | None = None
    image: str | None = None
    home: str | None = None
    has_baseline: bool = False
    only_collecting: bool = False
    restored: dict[int, int] = {}
    losses: dict[int, int] = {}
    salvaged: set[int] = set()
    oversized: dict[int, list[str]] = {}
    webhook_tries: int = 0
    webhook_after: float = 0


class Task:
    def __init__(self, record: stored.TaskRecord, facilities: Facilities) -> None:
        self.uid, self.fingerprint, self.settled = record.uid, record.fingerprint, record.settled
        self.info = task_from_json(json.loads(record.info))
        self.journal = Journal.model_validate(json.loads(record.journal))
        self.facilities, self.settings, self.sandboxes = facilities, facilities.settings, facilities.sandboxes
        self.directory = facilities.directory / record.uid
        self.source = self.directory / "source"
        self.report = Reporter(record.uid, self.info, facilities.backlog, facilities.traces)
        self.news = News()
        self.log = Log(self.directory / "log", self.news, facilities.background)
        # Held by whatever is working on it: a step of its workflow, or a request that changes one that has ended.
        self.working = asyncio.Lock()
        # Held from deciding what becomes of the sandboxes that were kept for it until that is done.
        self.releasing = asyncio.Lock()
        self.needed: dict[str, Task] = {}
        self._saving = asyncio.Lock()
        self._sealed = record.manifest

    @cached_property
    def manifest(self) -> Manifest:
        return Manifest.model_validate(json.loads(self.facilities.keyring.open(self._sealed, self.uid)))

    @property
    def timeout(self) -> float:
        return self.manifest.lifecycle.timeout or self.settings.timeouts.task

    @property
    def deadline(self) -> float:
        assert self.info.expires_at
        return self.info.expires_at.timestamp()

    @property
    def change(self) -> Change:
        info, prompt = self.info, self.manifest.agent.prompt or ""
        subject = info.name or prompt.strip().partition("\n")[0][:72] or f"Task {info.id}"
        return Change(message=f"{subject}\n\nHutch-Task: {info.id}\n", time=int(info.created_at.timestamp()))

    def timed_out(self) -> Failure:
        return Failure("timeout", f"It reached its time limit of {format_duration(self.timeout)}.")

    def verdict(self, attempt: int | None) -> Failure | None:
        if attempt is None:
            return None
        found = self.journal.verdicts.get(attempt) or self.journal.verdicts.get(WHOLE_TASK)
        return Failure(*found) if found else None

    async def condemn(self, attempt: int, failure: Failure) -> None:
        """Has it stop. The first reason stands."""
        if not self.verdict(attempt):
            self.journal.verdicts[attempt] = failure.kind, failure.message
        await self.save()

    async def unless_condemned[R](self, attempt: int | None, work: Awaitable[R], deadline: Callable[[], Deadline]) -> R:
        """For work that can be dropped at any point. With no `attempt`, only the deadline stops it, which may move."""
        working = asyncio.ensure_future(work)
        working.add_done_callback(lambda _: self.news.tell())
        try:
            while not (working.done() or self.verdict(attempt)) and (left := deadline()[0] - time.time()) > 0:
                await self.news.until(lambda: working.done() or self.verdict(attempt), left)
            if working.done():
                return working.result()
            raise self.verdict(attempt) or deadline()[1]
        finally:
            await end(working, why=OVERDUE if time.time() >= deadline()[0] else None)

    def stage_deadline(self, seconds: float) -> Deadline:
        if (limit := self.journal.stage_began + seconds) >= self.deadline:
            return self.deadline, self.timed_out()
        return limit, Failure("timeout", f"It was still {self.info.state} after {format_duration(seconds)}.")

    @contextlib.contextmanager
    def waiting(self, why: str) -> Iterator[None]:
        self.info.waiting = why
        try:
            yield
        finally:
            self.info.waiting = None

    async def enter(self, state: TaskState, **changes: Any) -> None:
        if self.info.state != state:
            self.journal.stage_began = time.time()
            self.log.note("state", state)
            await self.save(state=state, **changes)

    async def save(self, **changes: Any) -> None:
        """`changes` to its info show only once they are on disk. With the disk full, this waits for room."""
        policy = self.settings.retries.storage
        for failures in count(1):
            try:
                return await self.try_to_save(**changes)
            except UnavailableError as error:
                if failures == policy.attempts:
                    log.error("a task cannot be saved, and waits until it can", task=self.info.id, error=str(error))
                with self.waiting(str(error)):
                    await asyncio.sleep(delay(policy, failures))
        return None

    async def try_to_save(self, **changes: Any) -> None:
        await self.facilities.background.finish(self._save(changes))

    async def _save(self, changes: dict[str, Any]) -> None:
        async with self._saving:
            if moved := changes.get("state", self.info.state) != self.info.state:
                changes["stages"] = [*self.info.stages, Stage(changes["state"], changes.get("ended_at") or now())]
            columns = columns_of(replace(self.info, **changes), self.journal, self.facilities)
            await self.facilities.database.run(stored.update, self.uid, columns)
            vars(self.info).update(changes)
            self.settled = columns["settled"]
            if moved:
                self.report.moved_on(self.directory)
        self.news.tell()
        if "state" in changes or self.settled:
            self.facilities.changed.set()

    @contextlib.asynccontextmanager
    async def taken_from_workflow(self) -> AsyncIterator[None]:
        """For one that has ended. A webhook that is still due is given up."""
        if self.info.webhook == "due":
            await self.try_to_save(webhook="failed")
        async with self.working:
            yield


def columns_of(info: TaskInfo, journal: Journal, facilities: Facilities) -> dict[str, Any]:
    prune_at = None
    if info.ended_at and not info.pruned_at:
        kept = getattr(facilities.settings.retention, info.state.removesuffix("_preserved"))
        prune_at = info.ended_at + timedelta(seconds=kept)
    return {
        "state": info.state,
        "settled": info.ended and info.webhook != "due",
        "prune_at": prune_at,
        "info": to_json(replace(info, waiting=None)).decode(),
        "journal": json.dumps(journal.model_dump(), default=list),
    }


def now() -> datetime:
    return datetime.now(UTC)
