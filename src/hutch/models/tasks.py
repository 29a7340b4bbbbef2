"""What the API reports about tasks."""

import codecs
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from .records import from_json

TaskState = Literal[
    "pending",
    "staging",
    "provisioning",
    "ready",
    "running",
    "completing",
    "completed",
    "failed",
    "failed_preserved",
    "cancelled",
]
AttemptState = Literal["starting", "running", "verifying", "collecting", "passed", "failed", "cancelled"]
FailureKind = Literal[
    "cancelled",
    "dependency",
    "staging",
    "provisioning",
    "setup",
    "agent",
    "verify",
    "timeout",
    "hang",
    "max_cost",
    "max_turns",
    "out_of_memory",
    "sandbox_lost",
    "disk_full",
    "collection",
    "push",
    "internal",
]
# `event` is what Hutch says of the task, and `agent` is an agent's own stream of JSON lines.
LogStream = Literal["stdout", "stderr", "event", "agent"]
READABLE: tuple[LogStream, ...] = ("stdout", "stderr", "event")
ENDED = ("completed", "failed", "failed_preserved", "cancelled")
PATCH = "changes.patch"
# The directory of a download that has the artifacts whose paths are absolute.
ABSOLUTE = "_root"
# Where the CLI puts results. It is never uploaded.
RESULTS = "hutch-results"
# In a sandbox.
TASK_DIRECTORY = "/.hutch-task"
PROMPT_FILE = f"{TASK_DIRECTORY}/prompt.md"
# How a repository's `url` starts, unless it is a local path.
REMOTE = r"[A-Za-z][A-Za-z0-9+.-]*://|[\w.-]+@[\w.-]+:"


@dataclass
class AttemptInfo:
    """`tool` is what its agent is using now, and `cost` is in dollars. `uncollected` is why its results are not all in.

    `checkpoint_seconds` is how long it has stood still for checkpoints, and `resumes` counts its lost sandboxes.
    """

    number: int
    state: AttemptState = "starting"
    sandbox: str | None = None
    exit_code: int | None = None
    verify_exit_code: int | None = None
    failure: FailureKind | None = None
    error: str | None = None
    uncollected: str | None = None
    patch_size: int | None = None
    tool: str | None = None
    turns: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None
    output_at: datetime | None = None
    checkpoint_at: datetime | None = None
    checkpoint_seconds: float = 0
    resumes: int = 0
    ended_at: datetime | None = None


@dataclass
class Stage:
    state: TaskState
    entered_at: datetime


@dataclass
class TaskInfo:
    """`waiting` is what holds it up, and `expires_at` is when its time is up. `failure` is the kind of its `error`.

    `attempt` is the one whose result is the task's. `commit` is what it started from, and `pushed` what it pushed.
    `pruned_at` is when its logs and artifacts were removed, all but its patches. `stages` are the states that it has
    been in, and `trace` is the id of its trace.
    """

    id: str
    name: str | None
    project: str
    node: str
    state: TaskState
    agent: str
    labels: dict[str, str]
    created_at: datetime
    waiting: str | None = None
    started_at: datetime | None = None
    expires_at: datetime | None = None
    ended_at: datetime | None = None
    exit_code: int | None = None
    failure: FailureKind | None = None
    error: str | None = None
    sandbox: str | None = None
    user: str | None = None
    workspace: str | None = None
    commit: str | None = None
    pushed: str | None = None
    attempt: int | None = None
    attempts: list[AttemptInfo] = field(default_factory=list)
    retry_of: str | None = None
    retried_as: str | None = None
    webhook: Literal["due", "delivered", "failed"] | None = None
    pruned_at: datetime | None = None
    stages: list[Stage] = field(default_factory=list)
    trace: str | None = None

    @property
    def ended(self) -> bool:
        return self.state in ENDED


@dataclass
class LogEntry:
    """`label` is the step that wrote it, or the type of an event. Reading from `cursor` gives what follows it."""

    cursor: int
    occurred_at: datetime
    stream: LogStream
    attempt: int | None
    label: str
    data: bytes
    _started: bytes = field(default=b"", repr=False, compare=False)

    @property
    def text(self) -> str:
        """A character that is split across entries comes whole, in the entry that completes it."""
        return codecs.utf_8_decode(self._started + self.data, "replace", False)[0]


@dataclass
class Artifact:
    """`size` and `sha256` are of what was collected. `error` is why that is not the whole file."""

    path: str
    size: int
    sha256: str
    mode: int
    error: str | None = None


def task_from_json(fields: dict[str, Any]) -> TaskInfo:
    attempts = [from_json(AttemptInfo, each) for each in fields["attempts"]]
    stages = [from_json(Stage, each) for each in fields.get("stages", [])]
    return from_json(TaskInfo, fields | {"attempts": attempts, "stages": stages})
