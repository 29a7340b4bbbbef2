"""What a task's progress adds to the metrics, the objectives, its trace and the daemon's log."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from prometheus_client import Histogram

from ..models.health import Objective
from ..models.records import ProcessInfo
from ..models.tasks import ENDED, TaskInfo
from ..store.backlog import Backlog
from ..telemetry import metrics
from ..telemetry.logs import log
from ..telemetry.traces import Traces, id_of
from .failure import Failure

# Each stage's objective, and the seconds that meet it.
_STAGE_LIMITS: dict[str, tuple[Objective, int]] = {
    "staging": ("staging_time", 60),
    "provisioning": ("provisioning_time", 300),
    "ready": ("start_time", 30),
    "completing": ("completing_time", 600),
}
_JUDGED: dict[str, tuple[Objective, Histogram | None]] = {
    "git_clone": ("clones", metrics.CLONE),
    "sandbox_provision": ("provisions", None),
    "artifact_collect": ("collections", metrics.COLLECTION),
}
_PROVISION_SECONDS, _OVERTIME_SECONDS, _NOTICE_SECONDS = 300, 600, 60
# The failures that are none of the agent's or the user's doing.
_OURS = ("staging", "provisioning", "sandbox_lost", "collection", "push", "internal")
# Why an operation is cancelled, when that is for its deadline.
OVERDUE = "overdue"
Attributes = Mapping[str, str | float | None]


class Reporter:
    """Spans say what kind of failure there was, and never in whose words: those may be a guest's."""

    def __init__(self, uid: str, info: TaskInfo, backlog: Backlog, traces: Traces) -> None:
        self._uid, self._info, self._backlog, self._traces = uid, info, backlog, traces

    def moved_on(self, directory: Path) -> None:
        """For when the last of its stages has just been recorded."""
        info, place = self._info, len(self._info.stages) - 2
        log.info(f"task {info.state}", task=info.id, trace=info.trace, sandbox=info.sandbox, failure=info.failure)
        if place < 0 or (left := info.stages[place]).state in ENDED:
            return
        period = left.entered_at.timestamp(), info.stages[-1].entered_at.timestamp()
        seconds = period[1] - period[0]
        (metrics.QUEUE_TIME if left.state == "pending" else metrics.STAGE_TIME.labels(left.state)).observe(seconds)
        if limit := _STAGE_LIMITS.get(left.state):
            self._backlog.judge(limit[0], seconds < limit[1])
        self._span(left.state, self._id("stage", place), self._root(place), period, {}, None)
        if info.ended:
            self._ended(left.state, place, directory)

    @contextlib.contextmanager
    def operation(self, name: str, attempt: int | None = None) -> Iterator[None]:
        """One that is cut off early is not reported: it is no longer wanted, or the next daemon does it again."""
        began = time.time()
        try:
            yield
        except asyncio.CancelledError as cut:
            if OVERDUE in cut.args:
                self.operated(name, attempt, began, "timeout")
            raise
        except Exception as error:
            self.operated(name, attempt, began, error.kind if isinstance(error, Failure) else type(error).__name__)
            raise
        self.operated(name, attempt, began, None)

    def ran(self, step: str, attempt: int, sandbox: str, process: ProcessInfo, failure: Failure | None) -> None:
        """`process` has ended, or has been lost with its sandbox."""
        began, ended = process.started_at.timestamp(), process.ended_at.timestamp() if process.ended_at else time.time()
        about: Attributes = {"hutch.attempt": attempt, "hutch.sandbox": sandbox, "process.exit.code": process.exit_code}
        error = failure.kind if failure else None
        self._span(step, self._id(step, sandbox), self._stage(), (began, ended), about, error)

    def turned(self, attempt: int, number: int, period: tuple[float, float], tokens: tuple[int, int]) -> None:
        sandbox = self._info.attempts[attempt - 1].sandbox
        about = {"hutch.attempt": attempt, "hutch.turn": number}
        about |= {"gen_ai.usage.input_tokens": tokens[0], "gen_ai.usage.output_tokens": tokens[1]}
        self._span("turn", self._id("turn", attempt, number), self._id("agent", sandbox), period, about, None)

    def hung(self, kind: str, late: float) -> None:
        log.warning("a task seems hung", hang=kind)
        metrics.HANGS.labels(kind).inc()
        self._backlog.judge("hangs_noticed", late <= _NOTICE_SECONDS)

    def _ended(self, stage: str, place: int, directory: Path) -> None:
        info, passed = self._info, self._info.state == "completed"
        ended, status = info.stages[-1].entered_at, "success" if passed else "failure"
        if info.state == "cancelled":
            metrics.CANCELLED.labels("hang" if info.failure == "hang" else "user").inc()
        else:
            metrics.COMPLETED.labels(status).inc()
            if not passed:
                early = {"staging": "staging", "provisioning": "provisioning", "setup": "provisioning"}
                late = stage if info.failure in ("collection", "push") or not info.user else "running"
                metrics.FAILED.labels(early.get(str(info.failure), late), info.failure).inc()
        self._backlog.judge("tasks", passed)
        if passed or info.failure in _OURS:
            self._backlog.judge("tasks_by_hutch", passed)
        if info.started_at and info.expires_at:
            metrics.TASK_TIME.labels(status).observe((ended - info.started_at).total_seconds())
            self._backlog.judge("end_to_end", (ended - info.expires_at).total_seconds() < _OVERTIME_SECONDS)
        with contextlib.suppress(OSError):
            for metric, patterns in ((metrics.OUTPUT_SIZE, ["log"]), (metrics.ARTIFACT_SIZE, ["*.pack"])):
                metric.observe(sum(path.stat().st_size for each in patterns for path in directory.glob(each)))
        again = self._root(place) != self._root(0)
        began = max((each.entered_at for each in info.stages[:-1] if each.state in ENDED), default=info.created_at)
        about = {"hutch.task.name": info.name, "hutch.task.state": info.state, "hutch.agent": info.agent}
        name, parent = ("collect again", self._root(0)) if again else ("task", None)
        self._span(name, self._root(place), parent, (began.timestamp(), ended.timestamp()), about, info.failure)

    def operated(self, name: str, attempt: int | None, began: float, error: str | None) -> None:
        ended = time.time()
        if error:
            log.warning("an operation of a task failed", operation=name, failure=error)
            metrics.ERRORS.labels("tasks", name, error).inc()
        objective, histogram = _JUDGED.get(name, (None, None))
        if objective:
            self._backlog.judge(objective, not error)
        if histogram:
            histogram.labels("failure" if error else "success").observe(ended - began)
        slow = ended - began >= _PROVISION_SECONDS
        if name == "sandbox_provision" and (slow or not error):
            self._backlog.judge("provision_latency", not slow)
        self._span(name, secrets.token_hex(8), self._stage(), (began, ended), {"hutch.attempt": attempt}, error)

    def _id(self, *names: object) -> str:
        return id_of(self._uid, *names)

    def _root(self, place: int) -> str:
        """A task that is asked to collect again ends once more."""
        return self._id("task", sum(stage.state in ENDED for stage in self._info.stages[:place]))

    def _stage(self) -> str:
        place = len(self._info.stages) - 1
        return self._root(0) if self._info.ended else self._id("stage", place)

    def _span(
        self, name: str, id: str, parent: str | None, period: tuple[float, float], about: Attributes, error: str | None
    ) -> None:
        if trace := self._info.trace:
            known = {"hutch.task": self._info.id, "hutch.project": self._info.project}
            self._traces.span(name, (trace, id, parent), period, {**known, **about}, error)
