"""Self-hosted sandboxes for AI agents."""

from .models.errors import (
    AuthError,
    BuildError,
    ConflictError,
    DamagedError,
    FileError,
    ForbiddenError,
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
lazy from .models.code import CodeContext, CodeEvent
lazy from .models.tasks import Artifact, AttemptInfo, LogEntry, TaskInfo
lazy from .sdk.blocking import Files, Images, Pools, PortLink, Process, Sandbox, Secrets, Snapshot, Volumes, Watch
lazy from .sdk.blocking_task import Task
lazy from .sdk.code import CodeResult
lazy from .sdk.files import AsyncFiles, AsyncWatch
lazy from .sdk.images import AsyncImages
lazy from .sdk.output import Chunk, Result
lazy from .sdk.pools import AsyncPools
lazy from .sdk.ports.handle import AsyncPortLink
lazy from .sdk.process import AsyncProcess
lazy from .sdk.sandbox import AsyncSandbox, AsyncSnapshot
lazy from .sdk.secrets import AsyncSecrets
lazy from .sdk.task import AsyncTask
lazy from .sdk.volumes import AsyncVolumes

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
    "CodeContext",
    "CodeEvent",
    "CodeResult",
    "ConflictError",
    "DamagedError",
    "Event",
    "FileError",
    "FileEvent",
    "FileInfo",
    "Files",
    "ForbiddenError",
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
