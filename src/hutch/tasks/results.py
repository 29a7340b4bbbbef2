"""Reads what a task has made: its log, and its artifacts."""

import asyncio
from collections.abc import AsyncGenerator
from functools import partial

from ..models.errors import NotFoundError
from ..models.tasks import PATCH, Artifact, LogEntry
from .artifacts import Pack, Stored, packs_of
from .task import Task


async def log_of(task: Task, cursor: int, follow: bool, quiet: float) -> AsyncGenerator[list[LogEntry]]:
    """In batches, to the end of the task if it is to `follow`. One is empty at the start, and after `quiet` seconds."""
    log = task.log

    def has_news(size: int) -> bool:
        return log.size != size or task.info.ended

    if task.info.pruned_at:
        raise NotFoundError(f"Task {task.info.id} is past its retention, and its log is gone.")
    await log.check(cursor)
    yield []
    end = log.size
    while follow or cursor < end:
        ended, size = task.info.ended, log.size
        if entries := await log.read(cursor):
            cursor = entries[-1].cursor
            yield entries
        elif ended or not follow:
            return
        elif not await task.news.until(partial(has_news, size), quiet):
            yield []


async def artifacts_of(task: Task, attempt: int | None) -> list[Artifact]:
    """The patch first, and then by path."""
    patch, files = [await asyncio.to_thread(pack.ended) for pack in _packs(task, attempt)]
    return [entry.describe() for entry in (*patch.values(), *(files[path] for path in sorted(files)))]


async def find_artifact(task: Task, attempt: int | None, path: str) -> tuple[Pack, Stored]:
    pack = _packs(task, attempt)[path != PATCH]
    if entry := (await asyncio.to_thread(pack.ended)).get(path):
        return pack, entry
    info = task.info
    why = "is past its retention, and " if info.pruned_at else f"is {info.state}, and " * (info.state != "completed")
    raise NotFoundError(f"Task {info.id} {why}has no artifact {path!r:.200}.")


def _packs(task: Task, attempt: int | None) -> tuple[Pack, Pack]:
    if attempt and attempt > max(len(task.info.attempts), 1):
        raise NotFoundError(f"Task {task.info.id} has no attempt {attempt}.")
    return packs_of(task.directory, attempt or task.info.attempt or 1)
