"""The steps of a task's workflow. Each goes on from wherever it was cut off, and does nothing once it is past."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta
from functools import partial

from ..models.errors import HutchError
from ..models.tasks import AttemptInfo, TaskState
from ..telemetry.logs import about, log
from ..telemetry.metrics import ERRORS
from ..wire import together
from . import staging, webhook
from .agents.adapter import Cli
from .agents.adapters import adapter_for
from .agents.transcript import Transcript
from .attempt import Attempt
from .failure import Failure
from .fleet import Fleet
from .layering import layer
from .log import Record
from .task import WHOLE_TASK, Task, now


class Stages:
    """`look_up` finds another task of the same project by its id."""

    def __init__(self, task: Task, look_up: Callable[[str, str], Awaitable[Task | None]]) -> None:
        self.task, self._look_up, self._fleet = task, look_up, Fleet(task)
        self._transcripts: dict[int, Transcript | None] = {}
        self._opened = False

    async def take(self, step: str, round: int) -> None:
        task = self.task
        with about(task=task.info.id, trace=task.info.trace):
            await self._take(step, round)

    async def _take(self, step: str, round: int) -> None:
        task = self.task
        async with task.working:
            if task.settled or round != task.journal.round:
                return
            try:
                await self._open()
                await getattr(self, step)()
            except Exception as error:
                if step in ("complete", "notify"):  # The task is given another workflow.
                    raise
                if not isinstance(error, Failure):
                    expected = isinstance(error, HutchError | OSError)
                    log.error("a task met a fault", task=task.info.id, error=str(error), exc_info=not expected)
                    ERRORS.labels("tasks", step, type(error).__name__).inc()
                    error = Failure("internal", f"Hutch could not {step} it: {error}")
                await task.condemn(WHOLE_TASK, error)

    async def stage(self) -> None:
        (task := self.task).needed.clear()
        if task.info.state == "pending" and not task.verdict(WHOLE_TASK):
            began = now()
            await task.enter("staging", started_at=began, expires_at=began + timedelta(seconds=task.timeout))
        if task.info.state != "staging" or not (repository := task.manifest.repository):
            return
        if repository.from_task:
            if not (parent := await self._look_up(task.info.project, repository.from_task)):
                raise Failure("staging", f"Task {repository.from_task} has been removed.")
            await asyncio.to_thread(staging.inherit, task, parent)
        elif repository.remote:
            limit = partial(task.stage_deadline, task.settings.timeouts.staging)
            await task.unless_condemned(WHOLE_TASK, staging.clone(task), limit)

    async def provision(self) -> None:
        task = self.task
        if task.info.state == "staging" and not task.verdict(WHOLE_TASK):
            await task.enter("provisioning")
        if task.info.state != "provisioning":
            return
        if isinstance(adapter := adapter_for(task.manifest.agent), Cli) and not task.journal.image:
            limit = partial(task.stage_deadline, task.settings.timeouts.provisioning)
            task.journal.image = await task.unless_condemned(WHOLE_TASK, layer(task, adapter), limit)
        if not task.info.attempts:
            task.info.attempts.append(AttemptInfo(1))
        await self._attempt(first := task.info.attempts[0]).run(until_ready=True)
        if first.state == "running":
            await task.enter("ready", attempts=[first, *map(AttemptInfo, range(2, task.manifest.attempts + 1))])
        else:
            await task.enter("completing")

    async def run(self) -> None:
        task = self.task
        if task.info.state == "ready":
            await task.enter("running")
        if task.info.state in ("running", "completing"):
            await together(*(self._attempt(info).run() for info in task.info.attempts))

    async def complete(self) -> None:
        task, info = self.task, self.task.info
        if info.ended:
            return
        chosen, failure = self._outcome()
        if chosen and not failure:
            failure = await self._push(chosen)
        for attempt in info.attempts:  # Only a fault of Hutch's own leaves one so.
            if not attempt.ended_at and not (attempt.uncollected and failure and failure.kind == "collection"):
                attempt.state, attempt.ended_at = "failed", now()
        kept = [each for each in info.attempts if failure and self._is_kept(each, failure)]
        spared = [sandbox for each in kept if (sandbox := self._fleet.find(each.number))]
        spared = [sandbox for sandbox in spared if sandbox.info.state in ("running", "paused")]
        await self._fleet.release(spared)
        await asyncio.gather(*map(self._fleet.keep, spared))
        state: TaskState = "failed_preserved" if spared else "failed" if failure else "completed"
        if failure and failure.kind in ("cancelled", "hang"):
            state = "cancelled"
        # One checkpoint stays for `retry`, and all while there is something left to collect.
        last = self._fleet.checkpoints(chosen.number)[:1] if chosen and state != "completed" else []
        if not (failure and failure.kind == "collection"):
            await self._fleet.forget([each for each in self._fleet.checkpoints() if each not in last])
        task.log.note("state", f"{state}: {failure}" if failure else state, once=not task.journal.round)
        await task.log.flush()
        task.journal.webhook_tries, task.journal.webhook_after = 0, 0
        await task.save(
            state=state,
            ended_at=now(),
            failure=failure and failure.kind,
            error=failure and failure.message,
            attempt=chosen and chosen.number,
            exit_code=chosen and chosen.exit_code,
            sandbox=spared[0].info.id if spared else chosen and chosen.sandbox,
            webhook="due" if self._has_a_webhook() else None,
        )

    async def notify(self) -> None:
        try:
            await webhook.notify(self.task)
        finally:
            if self.task.info.webhook in ("failed", "delivered"):
                await self._fleet.destroy(self._fleet.find("webhook"))

    async def _open(self) -> None:
        """Progress is not stored as it is made, so it is worked out again from the log."""
        task = self.task

        def replay(record: Record) -> None:
            if (number := record.entry.attempt) and number <= len(task.info.attempts) and record.offset:
                (attempt := task.info.attempts[number - 1]).output_at = record.entry.occurred_at
                if record.entry.stream == "agent" and not attempt.ended_at and (reader := self._transcript(attempt)):
                    reader.feed(record.source, record.entry.data, record.entry.occurred_at.timestamp())

        if not self._opened:
            await task.log.open(replay)
            self._opened = True

    def _transcript(self, info: AttemptInfo) -> Transcript | None:
        if info.number not in self._transcripts:
            self._transcripts[info.number] = adapter_for(self.task.manifest.agent).transcript(info)
        return self._transcripts[info.number]

    def _attempt(self, info: AttemptInfo) -> Attempt:
        task = self.task
        if transcript := None if info.ended_at else self._transcript(info):
            provider = str(adapter_for(task.manifest.agent).provider)
            transcript.provider = task.facilities.circuit(task.info.project, provider)
            transcript.on_turn = partial(task.report.turned, info.number)
        return Attempt(task, info, transcript)

    def _outcome(self) -> tuple[AttemptInfo | None, Failure | None]:
        """The attempt whose result is the task's, and why the task has not succeeded."""
        task, attempts = self.task, self.task.info.attempts
        passed = [each for each in attempts if each.state == "passed"]
        first = min(passed, key=lambda each: each.ended_at or now()) if passed else None
        stuck = next((each for each in attempts if each.uncollected and not each.ended_at), None)
        if stuck and not (first and task.manifest.select == "first"):
            return stuck, Failure("collection", f"{stuck.uncollected}. Try again with `hutch task collect`.")
        if first and task.manifest.select == "all":
            first = passed[0]
        chosen = first or next((each for each in attempts if each.state == "failed"), attempts[0] if attempts else None)
        if (verdict := task.verdict(WHOLE_TASK)) or first:
            return chosen, verdict
        if not (chosen and chosen.failure):
            return chosen, Failure("internal", "It ended without a result.")
        which = f"None of its {len(attempts)} attempts passed. Attempt {chosen.number}: " * (len(attempts) > 1)
        return chosen, Failure(chosen.failure, f"{which}{chosen.error}")

    def _is_kept(self, attempt: AttemptInfo, failure: Failure) -> bool:
        if failure.kind in ("cancelled", "hang"):
            return False
        if failure.kind == "internal":  # Nobody else has the agent's work.
            return attempt.patch_size is None
        preserving = self.task.manifest.lifecycle.failure_action == "preserve"
        return bool(attempt.uncollected) or (preserving and attempt.state != "cancelled")

    def _has_a_webhook(self) -> bool:
        try:
            return bool(self.task.manifest.lifecycle.webhook)
        except HutchError:  # The home has another key now.
            return False

    async def _push(self, chosen: AttemptInfo) -> Failure | None:
        task, repository = self.task, self.task.manifest.repository
        if not (repository and repository.push_branch):
            return None
        if not chosen.patch_size and not task.journal.inherited:
            task.log.note("pushed", "There are no changes, so nothing is pushed.", once=True)
            return None
        limit = time.time() + task.settings.timeouts.completing, Failure("push", "The push took too long.")
        try:
            task.info.pushed = await task.unless_condemned(WHOLE_TASK, staging.push(task, chosen.number), lambda: limit)
        except Failure as failure:
            return failure
        task.log.note("pushed", f"{task.info.pushed} to {repository.push_branch}", once=True)
        return None
