"""The parts of the task service, put together, and what callers can do to a task."""

import asyncio
import contextlib
import shutil
from collections.abc import AsyncIterator
from dataclasses import replace

from ..home import Home
from ..models.errors import ConflictError
from ..sandboxes.service import Sandboxes
from ..store.backlog import Backlog
from ..telemetry.traces import Traces
from . import retention
from .engine import Engine
from .facilities import Facilities
from .fleet import Fleet
from .registry import Registry
from .scheduler import Scheduler
from .submission import Submissions
from .task import WHOLE_TASK, Task, now


class Tasks:
    def __init__(self, home: Home, sandboxes: Sandboxes, backlog: Backlog, traces: Traces) -> None:
        home.tasks.mkdir(0o700, exist_ok=True)
        self.facilities = facilities = Facilities(home.tasks, sandboxes, sandboxes.keyring, backlog, traces)
        self.registry = Registry(facilities)
        self._engine = Engine(home.workflows, facilities, self.registry)
        self.scheduler = Scheduler(facilities, self.registry, self._engine)
        self.submissions = Submissions(facilities, self.registry, self.scheduler)
        self.followers_dropped = 0
        self._loops: list[asyncio.Task[None]] = []

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Tasks]:
        """Takes over from the last daemon, and leaves every task as it stands for the next."""
        await self.registry.load()
        try:
            yield self
        finally:
            for loop in self._loops:
                loop.cancel()
            await self._engine.close()
            await self.facilities.background.close()

    def go_on(self) -> None:
        """For when the daemon is serving, which starting DBOS would only delay."""
        pruning = retention.keep_pruning(self.facilities, self.registry)
        loops = self.scheduler.keep_admitting(), self._engine.keep_running(), pruning
        self._loops = [self.facilities.background.start(loop) for loop in loops]

    def is_working(self) -> bool:
        return not any(loop.done() for loop in self._loops)

    async def cancel(self, task: Task, reason: str | None) -> None:
        """Works in any state, and again. It returns once that is durable, which is before the task has ended."""
        if task.info.state == "failed_preserved":
            async with task.releasing:
                if task.info.state == "failed_preserved":
                    return await self.facilities.background.finish(retention.release(task))
        if not task.info.ended:
            why = f"It was cancelled: {reason}" if reason else "It was cancelled."
            task.journal.verdicts.setdefault(WHOLE_TASK, ("cancelled", why))
            # The agent stops even if there is no room to record why.
            task.news.tell()
            self.facilities.changed.set()
            await task.try_to_save()
        return None

    async def collect(self, task: Task) -> None:
        """Goes on from where collecting failed. Asking again does no harm."""
        await self.facilities.background.finish(self._collect(task))

    async def remove(self, task: Task) -> None:
        await self.facilities.background.finish(self._remove(task))

    async def _collect(self, task: Task) -> None:
        info = task.info
        if info.failure != "collection":
            return
        async with task.taken_from_workflow(), task.releasing:
            if not info.ended_at:
                return
            found = [Fleet(task).find(attempt.number) for attempt in info.attempts if attempt.uncollected]
            if not (kept := [sandbox for sandbox in found if sandbox and sandbox.info.state != "failed"]):
                raise ConflictError(f"Task {info.id} has no sandbox left to collect from. Retry it.")
            for sandbox in kept:
                await task.sandboxes.pauses.resume(sandbox)
            task.journal.round += 1
            task.journal.only_collecting = True
            await task.try_to_save(
                state="completing",
                attempts=[each if each.ended_at else replace(each, uncollected=None) for each in info.attempts],
                expires_at=info.expires_at and info.expires_at + (now() - info.ended_at),
                **dict.fromkeys(("ended_at", "failure", "error", "attempt", "webhook")),
            )
            self.registry.watch(task)
            self._engine.start(task)

    async def _remove(self, task: Task) -> None:
        info = task.info
        for other in self.registry:
            waiting = other.info.state in ("pending", "staging") and other.info.project == info.project
            if waiting and info.id in other.journal.needs:
                raise ConflictError(
                    f"Task {other.info.id} depends on {info.id}, and has not started. Cancel that first."
                )
            if other.journal.checkpoint and other.info.retry_of == info.id and other.info.project == info.project:
                raise ConflictError(f"Task {other.info.id} goes on from a checkpoint of {info.id}, and has not ended.")
        if info.ended:
            async with task.taken_from_workflow():
                if info.ended:
                    await retention.release(task)
                    await task.sandboxes.snapshots.delete(Fleet(task).checkpoints())
                    await self.registry.erase(task)
                    return await asyncio.to_thread(shutil.rmtree, task.directory, ignore_errors=True)
        raise ConflictError(f"Task {info.id} is still {info.state}. Cancel it first.")
