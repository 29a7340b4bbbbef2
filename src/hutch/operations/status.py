"""How this node stands."""

import os
from collections import Counter
from importlib.metadata import version

from ..models.records import Status
from ..sandboxes.service import Sandboxes
from ..tasks.service import Tasks

VERSION = version("hutch")


def node_status(sandboxes: Sandboxes, tasks: Tasks, project: str, url: str | None) -> Status:
    states = Counter(sandbox.info.state for sandbox in sandboxes.directory if sandbox.info.project == project)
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
        memory_available=sandboxes.capacity.memory()[1],
        disk_available=sandboxes.capacity.disk_available(),
        full=sandboxes.capacity.why_full(),
        tasks_running=sum(task.info.project == project for task in tasks.scheduler.at_work()),
        tasks_queued=sum(task.info.project == project for task in tasks.scheduler.queued()),
        tasks_limit=tasks.scheduler.limit,
        followers_dropped=tasks.followers_dropped,
    )
