"""Runs a task's own commands, and ends them when they are out of time, hung or no longer wanted."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Coroutine
from typing import Any

from ..models.errors import HutchError
from ..models.records import ProcessInfo
from ..models.requests import StartProcess
from ..models.tasks import FailureKind
from ..models.units import format_duration, format_size
from ..sandboxes.idleness import Activity
from ..store import sandboxes as stored
from ..wire import end
from .agents.transcript import Transcript
from .failure import Failure, Lost
from .workbench import Workbench, last_lines

_WARNINGS = (0.8, 0.95)
# How long after the daemon should have ended a command its sandbox does.
_BACKUP_SECONDS = 5


class Watchdog:
    """`step` is `setup`, `agent` or `verify`."""

    def __init__(self, bench: Workbench, step: FailureKind) -> None:
        self._bench, self._task, self._step = bench, bench.task, step
        self._attempt, self._timeouts = bench.task.info.attempts[bench.attempt - 1], bench.task.settings.timeouts
        self._awake_since = self._progress_at = time.time()
        self._activity: Activity | None = None

    async def run(
        self,
        request: StartProcess,
        transcript: Transcript | None = None,
        beside: Callable[[], Coroutine[Any, Any, None]] | None = None,
    ) -> tuple[int | None, Failure | None]:
        """Its exit code, and why it has not passed. `beside` runs for as long as it does."""
        bench, task, step = self._bench, self._task, self._step
        start = task.journal.restored.get(bench.attempt, 0) if step == "agent" else 0
        if not (info := await bench.process(step)):
            if failure := task.verdict(bench.attempt) or (task.timed_out() if time.time() >= task.deadline else None):
                return None, failure
            request.timeout = self._backup_limit()
            try:
                info = await bench.start(step, request)
            except HutchError as error:
                return None, Failure(step, f"{self._name} could not be started: {error}")
        elif info.exit_code is None:
            await bench.limit_time(step, self._backup_limit())
            sandbox = bench.sandbox.info
            resumed = await task.facilities.database.run(stored.last_resumed, sandbox.id)
            self._awake_since = max(info.started_at, resumed or sandbox.created_at).timestamp()
        following = asyncio.create_task(bench.follow(step, step, transcript, start))
        helpers = [asyncio.create_task(self._watch())] if info.exit_code is None else []
        helpers += [asyncio.create_task(beside())] if beside and helpers else []
        try:
            await asyncio.wait([following, *helpers[:1]], return_when=asyncio.FIRST_COMPLETED)
            if not following.done():
                await end(*helpers[1:])
                helpers[0].result()
                await self._read_the_rest(following)
            info = await following
        except Lost:
            self._report(info, transcript, Failure("sandbox_lost", ""))
            raise
        finally:
            await end(following, *helpers)
        self._report(info, transcript, failure := await self._judge(info, transcript))
        if step != "setup" or failure:  # Setup may leave servers running for the agent.
            await bench.terminate(step, self._grace if task.verdict(bench.attempt) else 0)
        return info.exit_code, failure

    def _report(self, info: ProcessInfo, transcript: Transcript | None, failure: Failure | None) -> None:
        if transcript:
            transcript.end_turn(time.time())
        self._task.report.ran(self._step, self._bench.attempt, self._bench.sandbox.info.id, info, failure)

    @property
    def _name(self) -> str:
        return "The agent" if self._step == "agent" else self._step.title()

    @property
    def _grace(self) -> float:
        return 0 if self._bench.attempt in self._task.journal.salvaged else self._timeouts.grace

    def _backup_limit(self) -> float:
        return max(self._task.deadline - time.time(), 0) + self._timeouts.grace + _BACKUP_SECONDS

    async def _read_the_rest(self, following: asyncio.Task[ProcessInfo]) -> None:
        """Time that the log spends waiting for room is not the sandbox's."""
        waited, step = 0.0, min(self._timeouts.collect, 1)
        while not (await asyncio.wait([following], timeout=step))[0]:
            if (waited := 0 if self._task.log.is_stuck else waited + step) > self._timeouts.collect:
                raise Lost("its agent never reported the end of a process")

    async def _watch(self) -> None:
        """Returns once it has ended the command."""
        bench, task = self._bench, self._task
        warnings = [(task.deadline - task.timeout * (1 - share), share) for share in _WARNINGS]
        check_at = time.time() + self._timeouts.health_check
        while not (verdict := task.verdict(bench.attempt)):
            while warnings and time.time() >= warnings[0][0]:
                used = f"It has used {warnings.pop(0)[1]:.0%} of its time limit of {format_duration(task.timeout)}."
                task.log.note("warning", used, once=True)
            if time.time() >= task.deadline:
                await task.condemn(bench.attempt, task.timed_out())
            elif time.time() >= check_at:
                await self._check_health()
                check_at = time.time() + self._timeouts.health_check
            else:
                wake_at = min(check_at, warnings[0][0] if warnings else task.deadline)
                await task.news.until(lambda: task.verdict(bench.attempt), wake_at - time.time())
        bench.note("stopping", verdict.message, once=True)
        await bench.terminate(self._step, self._grace)

    async def _check_health(self) -> None:
        bench, timeouts, moment = self._bench, self._timeouts, time.time()
        if bench.sandbox.info.state == "paused":
            self._awake_since = moment
            return
        with contextlib.suppress(HutchError):  # Whoever follows its output knows if it has stopped answering.
            before, self._activity = self._activity, await bench.sandbox.channel.call("activity", {}, Activity)
            if before and not self._activity.is_quiet(before, timeouts.health_check):
                self._progress_at = moment
            if await bench.disk_is_full():
                bench.note("warning", f"Its disk of {format_size(bench.sandbox.info.disk)} is full.", once=True)
        output_at = max(self._awake_since, self._attempt.output_at.timestamp() if self._attempt.output_at else 0)
        for kind, since, limit, what in (
            ("no_progress", max(output_at, self._progress_at), timeouts.no_progress, "written nothing and used no CPU"),
            ("no_output", output_at, timeouts.no_output, "had no output"),
        ):
            if moment - since >= limit:
                when = time.strftime("%H:%M:%S UTC", time.gmtime(since))
                hang = Failure("hang", f"{self._name} has {what} for {format_duration(limit)}, since {when}.")
                if bench.note("hang", hang.message, once=True):
                    self._task.report.hung(kind, moment - since - limit)
                if self._task.manifest.lifecycle.on_hang == "cancel":
                    await self._task.condemn(bench.attempt, hang)

    async def _judge(self, info: ProcessInfo, transcript: Transcript | None) -> Failure | None:
        bench, task, sandbox = self._bench, self._task, self._bench.sandbox.info
        if verdict := task.verdict(bench.attempt):
            return verdict
        # By when it ended, not by when the daemon came to hear of that.
        if info.timed_out or (info.ended_at and info.ended_at.timestamp() > task.deadline):
            return task.timed_out()
        reported = transcript.failure(info.exit_code) if transcript else None
        if not info.exit_code and not reported:
            return None
        for refusal in await bench.refusals():
            bench.note("refused", refusal, once=True)
        if info.oom_killed:
            return Failure("out_of_memory", f"{self._name} reached the memory limit of {format_size(sandbox.memory)}.")
        how = f"was ended by signal {info.signal}" if info.signal else f"exited with code {info.exit_code}"
        if await bench.disk_is_full():
            return Failure("disk_full", f"{self._name} {how}, with its disk of {format_size(sandbox.disk)} full.")
        if reported:
            return reported
        last = "" if transcript and transcript.spoke else last_lines(await bench.tail(self._step, info), 1)
        return Failure(self._step, f"{self._name} {how}" + (f": {last}" if last else "."))
