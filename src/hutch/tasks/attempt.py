"""One attempt, from its first sandbox to its results, through as many sandboxes as it takes."""

import contextlib
import math
import time
from collections.abc import Awaitable
from functools import partial

from ..models.errors import DamagedError, HutchError
from ..models.requests import CreateSandbox
from ..models.tasks import AttemptInfo, AttemptState
from ..models.units import format_duration
from ..sandboxes.sandbox import Sandbox
from . import networks, provisioning
from .agents.adapters import adapter_for
from .agents.transcript import Transcript
from .artifacts import packs_of
from .checkpoints import keep_checkpointing
from .collecting import LARGEST_IN_PATCH, Collector
from .failure import Failure, Lost
from .fleet import Fleet
from .task import WHOLE_TASK, Task, now
from .watchdog import Watchdog
from .workbench import Workbench


class Attempt:
    def __init__(self, task: Task, info: AttemptInfo, transcript: Transcript | None) -> None:
        self._task, self._info, self._number, self._transcript = task, info, info.number, transcript
        self._fleet, self._journal = Fleet(task), task.journal

    async def run(self, until_ready: bool = False) -> None:
        """Until it has ended, or has results that cannot be collected."""
        info = self._info
        while not info.ended_at and not info.uncollected and not (until_ready and info.state != "starting"):
            try:
                await self._take_a_step(await self._bench())
            except Lost as loss:
                await self._recover(str(loss))
            except Failure as failure:
                await self._fail(failure)

    async def _take_a_step(self, bench: Workbench) -> None:
        task, info, verify = self._task, self._info, self._task.manifest.verify
        if info.state == "starting":
            await self._prepare(bench)
            await self._enter("running")
        elif info.state == "running":
            command, env = adapter_for(task.manifest.agent).command(bench.sandbox.info, task.manifest.sandbox)
            request = provisioning.as_agent(bench, command, env)
            watchdog, checkpoints = Watchdog(bench, "agent"), partial(keep_checkpointing, bench)
            (info.exit_code, failure), info.tool = await watchdog.run(request, self._transcript, checkpoints), None
            await self._enter("verifying" if verify and not failure else "collecting", failure)
        elif info.patch_size is None:  # Before verify, whose files and leavings are not the agent's.
            info.patch_size = await Collector(bench).patch()
            if info.state == "verifying":
                await task.save()
        elif info.state == "verifying" and verify:
            if verify.files and not await bench.process("verify"):
                await provisioning.place_files(bench, verify)
            request = provisioning.as_agent(bench, provisioning.strictly(verify.command), {})
            info.verify_exit_code, failure = await Watchdog(bench, "verify").run(request)
            await self._enter("collecting", failure)
        else:
            await Collector(bench).artifacts()
            await self._flush_buckets(bench)
            await self._end()

    async def _bench(self) -> Workbench:
        task, info = self._task, self._info
        if not (sandbox := self._fleet.find(self._number)):
            if info.sandbox:
                raise Lost((await task.sandboxes.directory.find(task.info.project, info.sandbox)).info.reason)
            sandbox = await (self._salvage() if self._number in self._journal.salvaged else self._in_time(self._new()))
        if info.sandbox != sandbox.info.id:
            info.sandbox = sandbox.info.id
            await task.save(**({"sandbox": info.sandbox} if self._number == 1 else {}))
        return Workbench(task, sandbox, self._number)

    def _in_time[R](self, work: Awaitable[R]) -> Awaitable[R]:
        task = self._task
        seconds = task.settings.timeouts.provisioning if task.info.state == "provisioning" else math.inf
        return task.unless_condemned(self._number, work, partial(task.stage_deadline, seconds))

    async def _new(self) -> Sandbox:
        if sandbox := await self._from_a_checkpoint():
            return sandbox
        if self._journal.checkpoint:
            raise Failure("provisioning", f"Checkpoint {self._journal.checkpoint} can no longer be used.")
        if self._journal.restored.pop(self._number, None) is not None:
            await self._task.save()
        if self._info.resumes:
            self._note("resumed", "There is no checkpoint, so it starts again from the beginning.")
        try:
            return await self._fleet.create(self._number, provisioning.first_request(self._task, self._number))
        except HutchError as error:
            raise Failure("provisioning", error) from None

    async def _salvage(self) -> Sandbox:
        """Only to collect from, so a verdict does not stop it."""
        task = self._task
        limit = time.time() + task.settings.timeouts.provision, Failure("provisioning", "There was no room.")
        if not (sandbox := await task.unless_condemned(None, self._from_a_checkpoint(), lambda: limit)):
            raise Failure("sandbox_lost", "It has no checkpoint.")
        return sandbox

    async def _from_a_checkpoint(self) -> Sandbox | None:
        task, asked, salvaging = self._task, self._task.manifest.sandbox, self._number in self._journal.salvaged
        checkpoints = [each.info for each in self._fleet.checkpoints(self._number)]
        if self._journal.checkpoint in task.sandboxes.snapshots and self._number == 1:
            checkpoints.append(task.sandboxes.snapshots[str(self._journal.checkpoint)].info)
        for checkpoint in checkpoints:
            own = checkpoint.id != self._journal.checkpoint
            self._journal.restored[self._number] = int(checkpoint.tags["offset"]) if own else 0
            await task.save()
            request = CreateSandbox(
                snapshot=checkpoint.id,
                name=asked.name if self._number == 1 else None,
                tags=asked.tags,
                ttl=asked.ttl,
                network=networks.NONE if salvaging else None,
            )
            try:
                sandbox = await self._fleet.create(self._number, request)
            except DamagedError as error:
                self._note("warning", str(error))
                continue
            seconds = round((now() - checkpoint.created_at).total_seconds())
            age = f"checkpoint {checkpoint.id}, of {format_duration(seconds)} ago"
            if salvaging:
                self._note("salvaged", f"Its results are those of {age}.")
            elif self._info.resumes or not own:
                self._note("resumed", f"It goes on from {age}. Work since then is repeated.")
            return sandbox
        return None

    async def _prepare(self, bench: Workbench) -> None:
        task = self._task
        if self._number in self._journal.restored:
            return
        if not await bench.process("setup"):
            await self._in_time(provisioning.furnish(bench))
            if task.manifest.setup:
                await task.save()
        await provisioning.set_up(bench)
        if task.manifest.setup and task.info.state == "provisioning":  # Setup has only the task's own limit.
            self._journal.stage_began = time.time()
        await self._in_time(provisioning.hand_over(bench, LARGEST_IN_PATCH))
        if task.manifest.attempts > 1 and task.info.state == "provisioning" and not self._fleet.checkpoints(WHOLE_TASK):
            try:
                await self._in_time(bench.reach(lambda: self._fleet.checkpoint(bench.sandbox, WHOLE_TASK, 0)))
            except HutchError as error:
                raise Failure("provisioning", f"Its sandbox could not be forked: {error}") from None

    async def _flush_buckets(self, bench: Workbench) -> None:
        try:
            if bench.sandbox.info.mounts:
                await bench.reach(lambda: self._task.sandboxes.mounts.flush_or_refuse(bench.sandbox))
        except HutchError as error:
            raise Failure("collection", error) from None

    async def _recover(self, reason: str) -> None:
        task, info, journal, number = self._task, self._info, self._journal, self._number
        await self._fleet.destroy(self._fleet.find(number), f"its task gave it up: {reason}"[:500])
        self._note("lost", f"Sandbox {info.sandbox} is lost: {reason}")
        info.sandbox, info.tool = None, None
        more = task.manifest.lifecycle.artifact_patterns or task.manifest.sandbox.mounts or number in journal.oversized
        if info.state == "collecting" and info.patch_size is not None and not more:
            return await self._end()
        if task.info.state == "provisioning":  # The time that setup took is not the stage's.
            journal.stage_began = time.time()
        if failure := task.verdict(number) or self._why_not_resume(reason):
            if not self._turn_to_salvage(failure):
                if more or info.patch_size is None:
                    info.uncollected = f"Its sandbox was lost before its results were all collected: {reason}"
                    self._note("uncollected", info.uncollected)
                return await self._end(failure)
        else:
            info.resumes += 1
            journal.losses[number] = journal.losses.get(number, 0) + 1
        info.exit_code = info.verify_exit_code = info.failure = info.error = info.patch_size = None
        journal.oversized.pop(number, None)
        for pack in packs_of(task.directory, number):
            pack.remove()
        return await self._enter("starting")

    def _turn_to_salvage(self, failure: Failure) -> bool:
        """False if there is nothing to gain by that."""
        journal, number = self._journal, self._number
        if self._info.patch_size is not None or number in journal.salvaged or not self._fleet.checkpoints(number):
            return False
        journal.salvaged.add(number)
        journal.verdicts[number] = failure.kind, failure.message
        return True

    def _why_not_resume(self, reason: str) -> Failure | None:
        task, lost = self._task, f"Its sandbox was lost: {reason}."
        if reason.startswith("out of memory") and "the host's kernel" not in reason:
            return Failure("out_of_memory", lost)
        if reason == "its time to live ended":
            return Failure("timeout", lost)
        if time.time() >= task.deadline:
            return task.timed_out()
        if task.manifest.lifecycle.on_sandbox_loss == "fail" or self._journal.only_collecting:
            return Failure("sandbox_lost", lost)
        if self._journal.losses.get(self._number, 0) >= task.settings.resumes:
            return Failure("sandbox_lost", f"{lost} It has been resumed {task.settings.resumes} times in a row.")
        return None

    async def _fail(self, failure: Failure) -> None:
        info, sandbox = self._info, self._fleet.find(self._number)
        if failure.kind == "collection":
            info.uncollected = failure.message
            self._note("uncollected", failure.message)
            return await self._task.save()
        if not sandbox or sandbox.info.id != info.sandbox or not self._task.info.user:
            failure = self._task.verdict(self._number) or failure
            if info.resumes and self._turn_to_salvage(failure):
                return await self._task.save()
            return await self._end(failure)
        if info.state == "starting":  # The agent has not run. What setup left may still say what went wrong.
            with contextlib.suppress(Failure):
                await Collector(Workbench(self._task, sandbox, self._number)).patch(changed=False)
            info.patch_size = 0
        return await self._enter("collecting", failure)

    async def _enter(self, state: AttemptState, failure: Failure | None = None) -> None:
        task, info = self._task, self._info
        info.state = state
        if failure:
            info.failure, info.error = failure.kind, failure.message
        at_work = any(each.state in ("starting", "running", "verifying") for each in task.info.attempts)
        wanted = "running" if at_work else "completing"
        if task.info.state in ("running", "completing") and task.info.state != wanted:
            return await task.enter("running" if at_work else "completing")
        return await task.save()

    async def _end(self, failure: Failure | None = None) -> None:
        task, info = self._task, self._info
        if failure and not info.failure:
            info.failure, info.error = failure.kind, failure.message
        info.ended_at = now()
        if task.manifest.attempts > 1:
            self._note("attempt", info.error or "It passed.")
        if not info.failure and task.manifest.select == "first" and not task.info.attempt:
            task.info.attempt = self._number
            for other in task.info.attempts:
                if other is not info:
                    self._journal.verdicts.setdefault(
                        other.number, ("cancelled", f"Attempt {self._number} passed first.")
                    )
        await self._enter(
            "cancelled" if info.failure in ("cancelled", "hang") else "failed" if info.failure else "passed"
        )
        if task.manifest.attempts > 1 and (sandbox := self._fleet.find(self._number)):  # To make room for the others.
            kept = info.state == "failed" and task.manifest.lifecycle.failure_action == "preserve"
            await (self._fleet.keep(sandbox) if kept else self._fleet.destroy(sandbox))

    def _note(self, type: str, message: str) -> None:
        self._task.log.note(type, message, self._number)
