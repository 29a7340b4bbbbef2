"""Clears away what a task that has ended no longer needs. Its record and its patches stay until it is removed."""

import asyncio
import contextlib
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

from ..host.disks import size_of
from ..models.errors import HutchError
from ..models.records import Collected
from ..sandboxes.adoption import ORPHAN_SECONDS
from ..store import tasks as stored
from ..telemetry.logs import log
from .facilities import Facilities
from .fleet import Fleet
from .registry import Registry
from .task import Task, now

_LONGEST_SECONDS, _RETRY_SECONDS = 3600, 5


async def keep_pruning(facilities: Facilities, registry: Registry) -> None:
    database, began = facilities.database, time.monotonic()
    # No task that ends meanwhile can be due any sooner.
    longest = min(_LONGEST_SECONDS, *vars(facilities.settings.retention).values())
    while True:
        try:
            for record in await database.run(stored.due_for_pruning, facilities.node, now()):
                await _prune_if_ended(registry.task_of(record))
            # A record may come back from a backup, as an orphaned sandbox's may.
            if time.monotonic() - began > ORPHAN_SECONDS:
                await _clear_strays(facilities)
            due = await database.run(stored.next_pruning, facilities.node)
            await asyncio.sleep(min(max((due - now()).total_seconds(), 0.01), longest) if due else longest)
        except (HutchError, OSError) as error:
            log.warning("cannot prune tasks", error=str(error))
            await asyncio.sleep(_RETRY_SECONDS)


async def collect(facilities: Facilities, registry: Registry, age: float | None, dry_run: bool) -> list[Collected]:
    """The tasks that are past their retention, or that ended at least `age` seconds ago."""
    found, moment, after = [], now(), ""
    due_by = moment if age is None else datetime.max.replace(tzinfo=UTC)
    while records := await facilities.database.run(stored.due_for_pruning, facilities.node, due_by, after):
        after = records[-1].uid
        for record, task in zip(records, map(registry.task_of, records), strict=True):
            due = record.prune_at and record.prune_at <= moment
            if due or (moment - (task.info.ended_at or moment)).total_seconds() >= (age or 0):
                checkpoints = sum(each.info.size for each in Fleet(task).checkpoints())
                found.append(Collected("task", task.info.id, checkpoints + sum(map(size_of, _prunable(task)))))
                if not dry_run:
                    await _prune_if_ended(task)
    return found


async def release(task: Task) -> None:
    """Lets go of the sandboxes that were kept for it."""
    await Fleet(task).release()
    if task.info.state == "failed_preserved":
        await task.try_to_save(state="failed")


async def _prune_if_ended(task: Task) -> None:
    async with task.taken_from_workflow():
        if task.info.ended:
            await _prune(task)


def _prunable(task: Task) -> list[Path]:
    return [path for path in task.directory.glob("*") if not path.name.startswith("patch-")]


async def _prune(task: Task) -> None:
    def remove_files() -> None:
        for path in _prunable(task):
            path.unlink()

    await release(task)
    await task.sandboxes.snapshots.delete(Fleet(task).checkpoints())
    await asyncio.to_thread(remove_files)
    task.log.size = task.log.written = 0
    await task.try_to_save(pruned_at=now())


async def _clear_strays(facilities: Facilities) -> None:
    """Directories that a crash left without a record."""
    old = [path for path in facilities.directory.iterdir() if time.time() - path.stat().st_mtime > ORPHAN_SECONDS]
    known = await facilities.database.run(stored.uids)
    for path in old:
        if path.name not in known:
            with contextlib.suppress(OSError):
                await asyncio.to_thread(shutil.rmtree, path)
