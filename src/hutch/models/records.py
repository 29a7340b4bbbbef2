"""What the API reports."""

import json
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, TypeVar

State = Literal["starting", "running", "failed", "destroyed"]
Record = TypeVar("Record")


@dataclass
class SandboxInfo:
    """`warm` says that it came from a pool. `reason` says why it ended, and `console` is kept if it failed."""

    id: str
    name: str | None
    project: str
    node: str
    state: State
    image: str
    runtime: str
    network: str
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
    """`error` is why the last attempt to refill it failed."""

    image: str
    size: int
    ready: int
    hits: int
    misses: int
    error: str | None


@dataclass
class Status:
    """`full` is why a new sandbox would have to wait."""

    version: str
    pid: int
    node: str
    url: str | None
    runtime: str
    running: int
    failed: int
    orphans: int
    memory_available: int
    disk_available: int
    full: str | None


def to_json(value: object) -> bytes:
    return json.dumps(value, default=_plain).encode()


def from_json(kind: type[Record], fields: dict[str, Any]) -> Record:
    """Leaves out the fields that a newer daemon has added."""
    known = {name: value for name, value in fields.items() if name in kind.__annotations__}
    times = {name: datetime.fromisoformat(value) for name, value in known.items() if value and name.endswith("_at")}
    return kind(**known | times)


def _plain(value: object) -> object:
    return value.isoformat() if isinstance(value, datetime) else vars(value)
