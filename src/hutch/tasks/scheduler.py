"""Lets tasks in, oldest first, when nothing stands in their way."""

import asyncio
import contextlib
import os
from collections import Counter

from ..host.circuit import Circuit
from ..host.config import Limits
from ..models.errors import HutchError, QuotaError, QuotaInUseError
from ..models.manifest import Manifest
from ..models.team import Resource
from ..sandboxes.admission import needs
from ..telemetry.logs import log
from .agents.adapters import adapter_for
from .engine import Engine
from .facilities import Facilities
from .failure import Failure
from .registry import Registry
from .task import WHOLE_TASK, Task

# Agents spend most of their time waiting for a model.
_TASKS_A_CORE, _MEMORY_A_TASK = 16, 1 << 30
_LOOK_SECONDS = 1.0


class Scheduler:
    """`limit` counts attempts, since each has a sandbox."""

    def __init__(self, facilities: Facilities, registry: Registry, engine: Engine) -> None:
        self._facilities, self._registry, self._engine = facilities, registry, engine
        self._capacity = facilities.sandboxes.capacity
        fitting = min(_TASKS_A_CORE * len(os.sched_getaffinity(0)), self._capacity.memory()[0] // _MEMORY_A_TASK)
        self.limit = facilities.settings.concurrency or max(fitting, 2)

    def queued(self) -> list[Task]:
        return [task for task in self._registry if task.info.state == "pending" and task not in self._engine]

    def at_work(self) -> list[Task]:
        return [task for task in self._registry if not task.info.ended and task in self._engine]

    def taken(self) -> int:
        return sum(map(_weight, self.at_work()))

    async def keep_admitting(self) -> None:
        changed = self._facilities.changed
        for task in self._registry:
            if task.info.state != "pending":
                self._engine.start(task)
        while True:
            changed.clear()
            try:
                await self._admit()
            except HutchError as error:
                log.warning("tasks cannot be let in", error=str(error))
            with contextlib.suppress(TimeoutError):  # Memory, disk and circuits come free without any event.
                await asyncio.wait_for(changed.wait(), _LOOK_SECONDS if self.queued() else None)

    async def _admit(self) -> None:
        if not (queued := self.queued()):
            return
        taken, at_quota = self.taken(), set[str]()
        # Once one has to wait for room, so do those after it, or a large one might never start.
        no_room = f"The host is full: {why}." if (why := self._capacity.why_full()) else None
        if why := self._facilities.sandboxes.pressure.why_closed():
            no_room = f"{why}."
        for task in queued:
            try:
                waiting = None if task.verdict(WHOLE_TASK) else await self._obstacle(task, at_quota)
            except Failure as failure:
                task.journal.verdicts.setdefault(WHOLE_TASK, (failure.kind, failure.message))
            if not task.verdict(WHOLE_TASK):
                if not waiting and not no_room and taken and taken + _weight(task) > self.limit:
                    no_room = f"The limit is {self.limit} attempts at once."
                if waiting or no_room:
                    task.info.waiting = waiting or no_room
                    continue
                taken += _weight(task)
                for circuit, _ in self._circuits(task):
                    circuit.let_through()
            task.info.waiting = None
            self._engine.start(task)

    async def _obstacle(self, task: Task, at_quota: set[str]) -> str | None:
        """Once one has to wait for its project's quota, so do the project's later ones."""
        unfinished = []
        for id in task.journal.needs:
            if not (needed := task.needed.get(id) or await self._registry.get(task.info.project, id)):
                raise Failure("dependency", f"It depends on task {id}, which has been removed.")
            task.needed[id] = needed
            if not needed.info.ended:
                unfinished.append(id)
            elif needed.info.state != "completed":
                how = "did not finish" if needed.info.state == "cancelled" else "failed"
                raise Failure("dependency", f"It depends on task {id}, which {how}: {needed.info.error}")
        if unfinished:
            return f"It depends on {', '.join(unfinished[:5])}."
        try:
            if (project := task.info.project) in at_quota or self._over_quota(task):
                at_quota.add(project)
                return f"Project {project} is at its quota."
            return next((why for circuit, why in self._circuits(task) if circuit.holding), None)
        except (HutchError, ValueError) as error:
            raise Failure("internal", f"Its manifest cannot be read: {error}") from None

    def _over_quota(self, task: Task) -> bool:
        """Tasks that have been let in count even before they have their sandboxes."""
        sandboxes, project = self._facilities.sandboxes, task.info.project
        if not sandboxes.projects.find(project).quotas:
            return False
        early = [each for each in self.at_work() if each.info.project == project and not each.info.sandbox]
        wanted = Counter[Resource]()
        for each in (task, *early):
            wanted.update(needs_of(each.manifest, sandboxes.config.limits))
        try:
            sandboxes.projects.check(project, wanted)
        except QuotaError as error:
            if early or isinstance(error, QuotaInUseError):
                return True
            raise Failure("provisioning", error) from None
        return False

    def _circuits(self, task: Task) -> list[tuple[Circuit, str]]:
        repository, found = task.manifest.repository, []
        if repository and repository.url and repository.remote and not repository.from_task:
            found.append((repository.url, "Clones from {} keep failing."))
        if provider := adapter_for(task.manifest.agent).provider:
            found.append((provider, "{} keeps answering 429."))
        return [(self._facilities.circuit(task.info.project, url), why.format(url.split("/")[2])) for url, why in found]


def needs_of(manifest: Manifest, usual: Limits) -> dict[Resource, float]:
    """For one attempt."""
    asked = manifest.sandbox
    return needs(asked.cpus or usual.cpus, asked.memory or usual.memory, asked.disk or usual.disk)


def _weight(task: Task) -> int:
    if task.verdict(WHOLE_TASK):
        return 0 if task.info.state == "pending" else 1
    if task.info.state in ("running", "completing"):
        return max(sum(not attempt.ended_at for attempt in task.info.attempts), 1)
    with contextlib.suppress(HutchError, ValueError):
        return task.manifest.attempts
    return 1
