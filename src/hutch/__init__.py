"""Self-hosted sandboxes for AI agents."""

from .models.errors import (
    AuthError,
    BuildError,
    ConflictError,
    DamagedError,
    FileError,
    HostError,
    HostFullError,
    HutchError,
    InvalidError,
    NotFoundError,
    NotRunningError,
    PausedError,
    QuotaError,
    RateLimitedError,
    RewoundError,
    TooLargeError,
    UnavailableError,
    UnflushedError,
    UnreachableError,
    WaitTimeoutError,
)
from .models.records import (
    Event,
    FileEvent,
    FileInfo,
    ImageInfo,
    PoolInfo,
    Preview,
    ProcessInfo,
    SandboxInfo,
    SecretInfo,
    SnapshotInfo,
    Transfer,
    VolumeInfo,
)
from .models.tasks import Artifact, AttemptInfo, LogEntry, TaskInfo
from .sdk.blocking import Files, Images, Pools, PortLink, Process, Sandbox, Secrets, Snapshot, Volumes, Watch
from .sdk.blocking_task import Task
from .sdk.files import AsyncFiles, AsyncWatch
from .sdk.images import AsyncImages
from .sdk.output import Chunk, Result
from .sdk.pools import AsyncPools
from .sdk.ports.handle import AsyncPortLink
from .sdk.process import AsyncProcess
from .sdk.sandbox import AsyncSandbox, AsyncSnapshot
from .sdk.secrets import AsyncSecrets
from .sdk.task import AsyncTask
from .sdk.volumes import AsyncVolumes

__all__ = [
    "Artifact",
    "AsyncFiles",
    "AsyncImages",
    "AsyncPools",
    "AsyncPortLink",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncSecrets",
    "AsyncSnapshot",
    "AsyncTask",
    "AsyncVolumes",
    "AsyncWatch",
    "AttemptInfo",
    "AuthError",
    "BuildError",
    "Chunk",
    "ConflictError",
    "DamagedError",
    "Event",
    "FileError",
    "FileEvent",
    "FileInfo",
    "Files",
    "HostError",
    "HostFullError",
    "HutchError",
    "ImageInfo",
    "Images",
    "InvalidError",
    "LogEntry",
    "NotFoundError",
    "NotRunningError",
    "PausedError",
    "PoolInfo",
    "Pools",
    "PortLink",
    "Preview",
    "Process",
    "ProcessInfo",
    "QuotaError",
    "RateLimitedError",
    "Result",
    "RewoundError",
    "Sandbox",
    "SandboxInfo",
    "SecretInfo",
    "Secrets",
    "Snapshot",
    "SnapshotInfo",
    "Task",
    "TaskInfo",
    "TooLargeError",
    "Transfer",
    "UnavailableError",
    "UnflushedError",
    "UnreachableError",
    "VolumeInfo",
    "Volumes",
    "WaitTimeoutError",
    "Watch",
]
