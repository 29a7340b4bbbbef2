"""What the API reports."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from .health import Level

State = Literal["starting", "running", "paused", "failed", "destroyed"]
PauseCause = Literal["request", "idle", "ttl", "shutdown", "pressure"]
SnapshotCause = Literal["request", "restore", "fork", "pause", "checkpoint"]
# The others go with their sandbox.
LASTING_CAUSES = ("request", "checkpoint")
# "public", "none", or the lists `allow` and `deny` and a `bandwidth`.
Network = str | dict[str, Any]
# The header in which a request names the generation of the sandbox that it is meant for.
GENERATION = "Hutch-Generation"
# The message that half-closes a connection which a WebSocket carries.
END_OF_DIRECTION = "end"


@dataclass
class SandboxInfo:
    """`warm` says that it came from a pool. `reason` says why it ended, and `console` is kept if it failed.

    `snapshot` is the one that it started from, and `head` the latest that its present state descends from.
    `generation` counts its restores. `volumes` and `mounts` are by path, and `unflushed` names files that its
    buckets did not have yet when it was paused.
    """

    id: str
    name: str | None
    project: str
    node: str
    state: State
    image: str
    runtime: str
    network: Network
    cpus: float
    memory: int
    disk: int
    processes: int
    tags: dict[str, str]
    warm: bool
    created_at: datetime
    expires_at: datetime | None = None
    lease: float | None = None
    ended_at: datetime | None = None
    reason: str | None = None
    console: str | None = None
    workdir: str = "/workspace"
    user: str = "root"
    ttl: float | None = None
    on_expiry: Literal["destroy", "pause"] = "destroy"
    idle_pause: float | None = None
    paused_by: PauseCause | None = None
    snapshot: str | None = None
    forked_from: str | None = None
    head: str | None = None
    generation: int = 0
    secrets: list[str] = field(default_factory=list)
    volumes: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, dict[str, Any]] = field(default_factory=dict)
    unflushed: list[str] = field(default_factory=list)


@dataclass
class SnapshotInfo:
    """`parent` is the nearest earlier snapshot of the same line. A deleted one is listed only where lines part.

    `taken_by` is `restore` for the state that a restore left, `fork` for the moment of a fork, and `checkpoint` for
    one of a task's.
    """

    id: str
    name: str | None
    project: str
    node: str
    sandbox: str
    parent: str | None
    taken_by: SnapshotCause
    files_only: bool
    size: int
    image: str
    runtime: str
    cpus: float
    memory: int
    disk: int
    processes: int
    tags: dict[str, str]
    created_at: datetime
    expires_at: datetime | None = None
    deleted_at: datetime | None = None


@dataclass
class ImageInfo:
    """`source` says what it was made from. `env`, `workdir` and `user` are what its commands get by default."""

    name: str
    id: str
    size: int
    source: str
    created_at: datetime
    env: dict[str, str]
    workdir: str
    user: str


@dataclass
class SecretInfo:
    """Never its value. `headers` are where it may be sent, besides the usual ones."""

    name: str
    hosts: list[str]
    headers: list[str]
    placeholder: str
    updated_at: datetime


@dataclass
class VolumeInfo:
    """`writer` and `readers` are the sandboxes that have it."""

    name: str
    id: str
    size: int
    created_at: datetime
    writer: str | None = None
    readers: list[str] = field(default_factory=list)


@dataclass
class Preview:
    url: str
    expires_at: datetime


@dataclass
class Collected:
    """What garbage collection removed, or would."""

    kind: Literal["snapshot", "image", "runtime", "build step", "template", "task", "log"]
    name: str
    size: int


@dataclass(frozen=True)
class Sample:
    """`cpus` is how many cores a sandbox has kept busy since the sample before."""

    taken_at: datetime
    cpus: float
    memory: int
    disk: int


@dataclass
class Event:
    id: int
    sandbox: str
    occurred_at: datetime
    type: str
    message: str


@dataclass
class ProcessInfo:
    """`exit_code` is None while it runs, and 128 plus `signal` if a signal ended it."""

    id: str
    command: str
    pid: int
    pty: bool
    started_at: datetime
    ended_at: datetime | None
    exit_code: int | None
    signal: int | None
    timed_out: bool
    oom_killed: bool
    output_size: int


@dataclass
class InputPosition:
    """How much of a writer's input the process has taken, and whether it will take no more."""

    offset: int
    closed: bool


@dataclass
class FileInfo:
    name: str
    path: str
    type: Literal["file", "directory", "symlink", "other"]
    size: int
    mode: int
    uid: int
    gid: int
    mtime: float
    target: str | None


@dataclass
class FileEvent:
    type: Literal["created", "modified", "attributes", "removed", "moved_from", "moved_to", "overflow"]
    path: str


@dataclass
class Transfer:
    """`skipped` counts sockets, pipes and devices, which are not copied."""

    entries: int
    bytes: int
    skipped: int


@dataclass
class PoolInfo:
    """It has either an `image` or a `snapshot`. `error` is why the last attempt to refill it failed."""

    image: str | None
    snapshot: str | None
    size: int
    ready: int
    hits: int
    misses: int
    error: str | None


@dataclass
class Status:
    """`full` is why a new sandbox would have to wait. `pressure` is why the `level` is not normal.

    `restores` counts the machines that this daemon has started from saved memory, and `fallbacks` those of them that
    took more than one attempt. `followers_dropped` counts the readers of tasks' logs that it cut off for being slow.
    """

    version: str
    pid: int
    node: str
    url: str | None
    runtime: str
    running: int
    paused: int
    failed: int
    orphans: int
    spares: int
    restores: int
    fallbacks: int
    snapshots_size: int
    snapshots_quota: int
    memory_available: int
    disk_available: int
    full: str | None
    tasks_running: int = 0
    tasks_queued: int = 0
    tasks_limit: int = 0
    followers_dropped: int = 0
    level: Level = "normal"
    pressure: str | None = None
    drained: bool = False
    memory_total: int = 0
    disk_total: int = 0
    project: str = "default"
    role: str = "admin"


def to_json(value: object) -> bytes:
    return json.dumps(value, default=_plain).encode()


def from_json[Record](kind: type[Record], fields: dict[str, Any]) -> Record:
    """Leaves out the fields that a newer daemon has added."""
    known = {name: value for name, value in fields.items() if name in kind.__annotations__}
    times = {name: datetime.fromisoformat(value) for name, value in known.items() if value and name.endswith("_at")}
    return kind(**known | times)


def _plain(value: object) -> object:
    return value.isoformat() if isinstance(value, datetime) else vars(value)
