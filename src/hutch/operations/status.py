"""How this node stands."""

import os
import shutil
from collections import Counter
from importlib.metadata import version

from ..models.records import Status
from ..sandboxes.pressure import LEVELS
from ..sandboxes.service import Sandboxes
from ..tasks.service import Tasks
from .tokens import Caller

VERSION = version("hutch")


def node_status(sandboxes: Sandboxes, tasks: Tasks, caller: Caller, url: str | None) -> Status:
    project, worst, (total, available) = caller.project, sandboxes.pressure.worst(), sandboxes.capacity.memory()
    states = Counter(sandbox.info.state for sandbox in sandboxes.directory if sandbox.info.project == project)
    disk = shutil.disk_usage(sandboxes.workshop.directory)
    return Status(
        version=VERSION,
        pid=os.getpid(),
        node=sandboxes.workshop.node,
        url=url,
        runtime=str(sandboxes.workshop.runtimes.default),
        running=states["running"],
        paused=states["paused"],
        failed=states["failed"],
        orphans=len(sandboxes.adoption.orphans),
        spares=len(sandboxes.spares.ready),
        restores=sandboxes.boots.restores,
        fallbacks=sandboxes.boots.fallbacks,
        snapshots_size=sum(snapshot.info.size for snapshot in sandboxes.snapshots.requested(project)),
        snapshots_quota=sandboxes.config.snapshots.quota,
        memory_available=available,
        memory_total=total,
        disk_available=disk.free,
        disk_total=disk.used + disk.free,
        full=sandboxes.capacity.why_full(),
        tasks_running=sum(task.info.project == project for task in tasks.scheduler.at_work()),
        tasks_queued=sum(task.info.project == project for task in tasks.scheduler.queued()),
        tasks_limit=tasks.scheduler.limit,
        followers_dropped=tasks.followers_dropped,
        level=LEVELS[worst.level],
        pressure=worst.reason if worst.level else None,
        drained=sandboxes.pressure.drained,
        project=project,
        role=caller.role,
    )
