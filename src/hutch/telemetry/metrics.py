"""What is counted and timed as it happens. No label holds an id or a name that a caller chose."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import get_args

from prometheus_client import Counter, Histogram, disable_created_metrics

from ..models.errors import HutchError
from ..models.health import Level
from ..models.tasks import FailureKind

disable_created_metrics()  # type: ignore[no-untyped-call]
_QUICK = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_LONG = (0.1, 0.25, 1, 2.5, 10, 30, 60, 300, 600, 1800, 3600, 14400, 86400)
_BYTES = tuple(1 << power for power in range(10, 38, 3))
_STATUS = ("success", "failure")
STAGES = ("pending", "staging", "provisioning", "ready", "running", "completing")


def _counter(name: str, text: str, **labels: Iterable[str]) -> Counter:
    return _from_zero(Counter(name, text, labels, "hutch"), labels.values())


def _histogram(name: str, text: str, buckets: Sequence[float], **labels: Iterable[str]) -> Histogram:
    return _from_zero(Histogram(name, text, labels, "hutch", buckets=buckets), labels.values())


def _from_zero[M: (Counter, Histogram)](metric: M, values: Iterable[Iterable[str]]) -> M:
    """Prometheus sees no increase in a series that starts at 1."""
    for each in filter(None, product(*values)):
        metric.labels(*each)
    return metric


@contextlib.contextmanager
def by_status(histogram: Histogram) -> Iterator[None]:
    """A caller's mistake is neither a success nor a failure."""
    began = time.monotonic()
    try:
        yield
    except Exception as error:
        if not isinstance(error, HutchError) or error.status >= 500:
            histogram.labels("failure").observe(time.monotonic() - began)
        raise
    histogram.labels("success").observe(time.monotonic() - began)


REQUESTS = _counter("requests", "Requests, by class of status", interface=("api",), status=("2xx", "4xx", "5xx"))
ERRORS = _counter("errors", "Failures of Hutch's own operations", component=(), operation=(), error_type=())
SPOOL_DROPPED = _counter("spool_dropped", "Audit entries and spans that were lost", spool=("backlog", "spans"))
LEVEL_CHANGES = _counter("degradation_changes", "Changes to each level", level=get_args(Level))
LOOP_LAG = _histogram("loop_lag_seconds", "How late the daemon's periodic work starts", _QUICK)

POOL_CLAIMS = _counter("pool_claims", "Machines that were asked of a pool", outcome=("hit", "miss"))
CREATE = _histogram(
    "create_phase_seconds",
    "From a create to its first result",
    _QUICK,
    phase=("admission", "machine", "claim", "first_result"),
)
PROVISION = _histogram("sandbox_provision_duration_seconds", "Getting a sandbox a machine", _QUICK, status=_STATUS)
AGENT_CONNECT = _histogram("agent_connect_duration_seconds", "A new machine's first answer", _QUICK, status=_STATUS)
SNAPSHOT_TIME = _histogram("snapshot_duration_seconds", "How long a guest stands still for a save", _QUICK)
SNAPSHOT_SIZE = _histogram("snapshot_size_bytes", "Saved states", _BYTES)

SUBMITTED = _counter("tasks_submitted", "Tasks that were accepted")
COMPLETED = _counter("tasks_completed", "Tasks that ended, other than by cancellation", status=_STATUS)
FAILED = _counter(
    "tasks_failed",
    "Tasks that failed",
    stage=("staging", "provisioning", "running", "completing"),
    reason=get_args(FailureKind)[1:],
)
CANCELLED = _counter("tasks_cancelled", "Tasks that were cancelled", reason=("user", "hang"))
RETRIED = _counter(
    "tasks_retried",
    "Operations of tasks that were tried again",
    operation=("git_clone", "sandbox_provision", "agent_connect", "artifact_collect", "git_push"),
)
HANGS = _counter("hangs_detected", "Hangs of tasks", hang_type=("no_output", "no_progress", "no_heartbeat"))
SUBMISSION = _histogram("task_submission_latency_seconds", "From a submission to its durable record", _QUICK)
QUEUE_TIME = _histogram("task_queue_time_seconds", "From submission to staging", _LONG)
TASK_TIME = _histogram("task_duration_seconds", "From staging to the end", _LONG, status=_STATUS)
STAGE_TIME = _histogram("task_stage_duration_seconds", "Time in a stage", _LONG, stage=STAGES[1:])
CLONE = _histogram("git_clone_duration_seconds", "Clones, with their retries", _LONG, status=_STATUS)
COLLECTION = _histogram("artifact_collection_duration_seconds", "Collecting results", _LONG, status=_STATUS)
ARTIFACT_SIZE = _histogram("task_artifact_size_bytes", "A task's patches and artifacts together", _BYTES)
OUTPUT_SIZE = _histogram("task_output_size_bytes", "A task's log", _BYTES)
OUTPUT_DROPPED = _counter("output_dropped_bytes", "Tasks' output for which there was no room")
FOLLOWERS_DROPPED = _counter("log_followers_dropped", "Readers of tasks' logs that were cut off for being slow")
FOLLOWER_LAG = _histogram("log_follower_lag_seconds", "How long a reader of a log takes to accept a piece", _QUICK)
