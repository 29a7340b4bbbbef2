"""Self-hosted sandboxes for AI agents."""

from .models.errors import (
    AuthError,
    ConflictError,
    FileError,
    HostFullError,
    HutchError,
    InvalidError,
    NotFoundError,
    NotRunningError,
    RateLimitedError,
    TooLargeError,
    UnavailableError,
    UnreachableError,
    WaitTimeoutError,
)
from .models.records import Event, FileEvent, FileInfo, PoolInfo, ProcessInfo, SandboxInfo, Transfer
from .sdk.blocking import Files, Pools, Process, Sandbox, Watch
from .sdk.files import AsyncFiles, AsyncWatch
from .sdk.output import Chunk, Result
from .sdk.pools import AsyncPools
from .sdk.process import AsyncProcess
from .sdk.sandbox import AsyncSandbox

__all__ = [
    "AsyncFiles",
    "AsyncPools",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncWatch",
    "AuthError",
    "Chunk",
    "ConflictError",
    "Event",
    "FileError",
    "FileEvent",
    "FileInfo",
    "Files",
    "HostFullError",
    "HutchError",
    "InvalidError",
    "NotFoundError",
    "NotRunningError",
    "PoolInfo",
    "Pools",
    "Process",
    "ProcessInfo",
    "RateLimitedError",
    "Result",
    "Sandbox",
    "SandboxInfo",
    "TooLargeError",
    "Transfer",
    "UnavailableError",
    "UnreachableError",
    "WaitTimeoutError",
    "Watch",
]
