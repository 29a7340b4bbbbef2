"""Checkpoints of a running agent, taken so that they do it no harm."""

import asyncio
import contextlib
import time

from ..models.errors import HutchError
from ..models.units import format_size
from ..sandboxes.freeze import InFlight
from .fleet import Fleet
from .task import WHOLE_TASK
from .workbench import Workbench

_IN_FLIGHT_SECONDS = 0.2
# A cautious guess at a save, for as long as there is none to go by.
_FIXED_SECONDS, _BYTES_PER_SECOND = 0.2, 200 << 20


async def keep_checkpointing(bench: Workbench) -> None:
    task, attempt = bench.task, bench.task.info.attempts[bench.attempt - 1]
    every, share = task.manifest.lifecycle.checkpoint_every, task.settings.checkpoint_share
    assert task.info.started_at
    began, last_took = task.info.started_at.timestamp(), 0.0
    # A new sandbox has nothing new to save, and a checkpoint would pass for progress since its last loss.
    since = attempt.checkpoint_at or task.info.started_at
    due = (max(since, bench.sandbox.info.created_at) if attempt.resumes else since).timestamp() + every
    while every:
        await asyncio.sleep(max(due - time.time(), _IN_FLIGHT_SECONDS))
        if not (machine := bench.sandbox.machine):
            continue
        with contextlib.suppress(OSError):  # It has just died.
            size = machine.cgroup.memory_held() + machine.disk_used()
            expected = max(last_took, _FIXED_SECONDS + size / _BYTES_PER_SECOND)
            if (due := began + (attempt.checkpoint_seconds + expected) / share) > time.time():
                continue
            if await machine.in_flight():
                continue
            tried_at = time.monotonic()
            try:
                last_took = await _take(bench)
            except HutchError as error:
                attempt.checkpoint_seconds += time.monotonic() - tried_at
                if isinstance(error, InFlight):
                    continue
                bench.note("warning", f"No checkpoint could be taken: {error}")
            due = time.time() + every


async def _take(bench: Workbench) -> float:
    task, fleet, attempt = bench.task, Fleet(bench.task), bench.task.info.attempts[bench.attempt - 1]
    offset = task.log.offsets.get(bench.source("agent"), task.journal.restored.get(bench.attempt, 0))
    await task.log.flush()
    taking = asyncio.ensure_future(fleet.checkpoint(bench.sandbox, bench.attempt, offset))
    try:
        began = time.time()
        taken, seconds = await asyncio.shield(taking)
        task.report.operated("checkpoint", bench.attempt, began, None)
    except asyncio.CancelledError:  # The agent has ended, perhaps before it was saved: that is nothing to go on from.
        with contextlib.suppress(HutchError):
            await fleet.forget([task.sandboxes.snapshots[(await taking)[0].id]])
        raise
    attempt.checkpoint_at = taken.created_at
    attempt.checkpoint_seconds += seconds
    task.journal.losses.pop(bench.attempt, None)
    bench.note("checkpoint", f"{taken.id}: {format_size(taken.size)}, with the agent still for {seconds:.2f} s")
    await task.save()
    own = [each for each in fleet.checkpoints(bench.attempt) if each.info.tags["attempt"] != str(WHOLE_TASK)]
    await fleet.forget(own[task.settings.checkpoints :])
    return seconds
