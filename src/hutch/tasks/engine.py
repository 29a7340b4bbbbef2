"""Sees to it that every task which has been let in has a workflow, whose steps run on the daemon's loop."""

import asyncio
import concurrent.futures
import contextlib
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..telemetry.logs import log
from .facilities import Facilities
from .registry import Registry
from .stages import Stages
from .task import Task
lazy from .workflows import Workflows

_LOOK_SECONDS, _STRANDED_SECONDS, _PRUNE_SECONDS = 0.25, 10, 60


class _Stopping(BaseException):
    """Ends a workflow's thread. It is no Exception, so DBOS leaves the workflow for the next daemon."""


class Engine:
    """DBOS is started for the first task, so that a daemon which has none pays nothing for it."""

    def __init__(self, database: Path, facilities: Facilities, registry: Registry) -> None:
        self._database, self._facilities, self._registry = database, facilities, registry
        self._loop, self._thread = asyncio.get_running_loop(), concurrent.futures.ThreadPoolExecutor(1, "workflows")
        self._workflows: Workflows | None = None
        self._stages: dict[str, Stages] = {}
        self._unqueued: set[str] = set()
        self._running: Counter[str] = Counter()
        self._seen_at: dict[str, float] = {}
        self._work = asyncio.Event()
        self._steps: set[asyncio.Task[None]] = set()
        self._closed = False

    def __contains__(self, task: Task) -> bool:
        return task.uid in self._stages

    def start(self, task: Task) -> None:
        if task not in self:
            self._stages[task.uid] = Stages(task, self._registry.get)
        self._unqueued.add(task.uid)
        self._seen_at[task.uid] = time.monotonic()
        self._work.set()

    async def keep_running(self) -> None:
        prune_at = 0.0
        while True:
            starting = any(not self._running[uid] for uid in self._stages)
            with contextlib.suppress(TimeoutError):
                seconds = _LOOK_SECONDS if starting else _STRANDED_SECONDS if self._stages else None
                await asyncio.wait_for(self._work.wait(), seconds)
            self._work.clear()
            try:
                await self._reconcile()
                if self._workflows and time.monotonic() > prune_at and not starting:
                    prune_at = time.monotonic() + _PRUNE_SECONDS
                    await self._loop.run_in_executor(self._thread, self._workflows.prune)
            except Exception as error:  # Those of DBOS have no common base.
                log.error("workflows cannot be started", error=str(error)[:500])
                await asyncio.sleep(1)

    async def close(self) -> None:
        self._closed = True
        for step in self._steps:
            step.cancel()
        await asyncio.gather(*self._steps, return_exceptions=True)
        await self._loop.run_in_executor(self._thread, self._shut_down)
        self._thread.shutdown()

    async def _reconcile(self) -> None:
        """A workflow ends early if DBOS cannot write, as on a full disk. Its task then gets another."""
        for uid, stages in list(self._stages.items()):
            if self._running[uid]:
                self._seen_at[uid] = time.monotonic()
            elif stages.task.settled:
                del self._stages[uid], self._seen_at[uid]
                self._unqueued.discard(uid)
            elif uid not in self._unqueued and time.monotonic() - self._seen_at[uid] > _STRANDED_SECONDS:
                log.warning("a task has no workflow, and gets another", task=stages.task.info.id)
                stages.task.journal.round += 1
                self.start(stages.task)
        if self._stages:
            rounds = {uid: self._stages[uid].task.journal.round for uid in self._unqueued}
            await self._loop.run_in_executor(self._thread, self._enqueue, rounds)
            for uid, round in rounds.items():
                self._seen_at[uid] = time.monotonic()
                if round == self._stages[uid].task.journal.round:
                    self._unqueued.discard(uid)

    def _shut_down(self) -> None:
        if self._workflows:
            self._workflows.close()

    def _enqueue(self, rounds: dict[str, int]) -> None:
        if not self._workflows:
            workflows = Workflows(self._database, self._facilities.node, self._take_in_thread, self._bracket)
            workflows.launch()
            self._workflows = workflows
        self._workflows.enqueue(rounds.items())

    @contextlib.contextmanager
    def _bracket(self, uid: str) -> Iterator[None]:
        def count(change: int) -> None:
            self._running += Counter({uid: change})
            if change < 0:
                self._work.set()

        self._loop.call_soon_threadsafe(count, 1)
        try:
            yield
        finally:
            if not self._closed:
                self._loop.call_soon_threadsafe(count, -1)

    def _take_in_thread(self, uid: str, round: int, step: str) -> None:
        try:
            if self._closed:
                raise _Stopping
            asyncio.run_coroutine_threadsafe(self._take(uid, round, step), self._loop).result()
        except concurrent.futures.CancelledError:
            raise _Stopping from None

    async def _take(self, uid: str, round: int, step: str) -> None:
        current = asyncio.current_task()
        assert current
        if self._closed:
            raise asyncio.CancelledError
        if not (stages := self._stages.get(uid)):
            raise LookupError("The last daemon left this workflow, and its task has settled or is in the queue again.")
        self._steps.add(current)
        try:
            await stages.take(step, round)
        except Exception as error:
            log.error("a task cannot be ended", task=stages.task.info.id, exc_info=error)
            raise
        finally:
            self._steps.discard(current)
