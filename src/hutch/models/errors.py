"""Every error that a caller can see, and its form on the wire: an RFC 9457 problem."""

import errno
from http import HTTPStatus
from typing import Any


class HutchError(Exception):
    """The base of all Hutch's errors. Raised as itself for trouble of Hutch's own that a retry will not cure."""

    code = "internal"
    status = 500
    retry_after: int | None = None

    def to_problem(self) -> dict[str, Any]:
        title = HTTPStatus(self.status).phrase
        return {"type": "about:blank", "title": title, "status": self.status, "detail": str(self), "code": self.code}


class InvalidError(HutchError, ValueError):
    code, status = "invalid", 422


class AuthError(HutchError):
    code, status = "unauthorized", 401


class ForbiddenError(HutchError):
    """The token's role does not allow it."""

    code, status = "forbidden", 403


class NotFoundError(HutchError, LookupError):
    code, status = "not_found", 404


class ConflictError(HutchError):
    code, status = "conflict", 409


class NotRunningError(ConflictError):
    """The sandbox is paused, has failed or has been destroyed."""

    code = "not_running"


class PausedError(NotRunningError):
    code = "paused"


class RewoundError(ConflictError):
    """The request belongs to a past that a restore has undone."""

    code = "rewound"


class QuotaError(ConflictError):
    code = "quota"


class QuotaInUseError(QuotaError):
    """It would fit once the project had less."""


class UnflushedError(ConflictError):
    """Files that were written to a mounted bucket have not reached it."""

    code = "unflushed"


class TooLargeError(HutchError):
    code, status = "too_large", 413


class RateLimitedError(HutchError):
    code, status, retry_after = "rate_limited", 429, 1


class HostError(HutchError):
    """The host lacks something that Hutch needs, or refused it."""

    code = "host"


class DamagedError(HutchError):
    """What was stored is not as it was written."""

    code = "damaged"


class BuildError(HutchError):
    """An image could not be pulled, imported or built from what was given."""

    code, status = "build", 422


class GuestError(HutchError):
    """The sandbox's agent failed, or sent something that it should not have."""

    code, status = "guest", 502


class UnavailableError(HutchError):
    code, status, retry_after = "unavailable", 503, 1


class HostFullError(UnavailableError):
    code, retry_after = "host_full", 5


class UnreachableError(HutchError, ConnectionError):
    """No daemon answered."""

    code = "unreachable"


class WaitTimeoutError(HutchError, TimeoutError):
    """The caller stopped waiting. What it was waiting for goes on."""

    code = "wait_timeout"


class FileError(OSError, HutchError):
    """A failed file operation. It is also the matching built-in error, such as FileNotFoundError."""

    code, status = "file", 409

    def to_problem(self) -> dict[str, Any]:
        name = errno.errorcode.get(self.errno or 0)
        return super().to_problem() | {"errno": name, "strerror": self.strerror, "path": self.filename}


class FileMissingError(FileError, FileNotFoundError):
    status = 404


class FilePresentError(FileError, FileExistsError):
    pass


class FileIsDirectoryError(FileError, IsADirectoryError):
    pass


class FileNotDirectoryError(FileError, NotADirectoryError):
    pass


class FilePermissionError(FileError, PermissionError):
    status = 403


_FILE_ERRORS: dict[int | None, type[FileError]] = {
    errno.ENOENT: FileMissingError,
    errno.EEXIST: FilePresentError,
    errno.EISDIR: FileIsDirectoryError,
    errno.ENOTDIR: FileNotDirectoryError,
    errno.EACCES: FilePermissionError,
    errno.EPERM: FilePermissionError,
}
_KINDS: list[type[HutchError]] = [
    *HutchError.__subclasses__(),
    *ConflictError.__subclasses__(),
    PausedError,
    HostFullError,
]
_BY_CODE = {kind.code: kind for kind in _KINDS}


def disk_full() -> HostFullError:
    return HostFullError("The host's disk is full. Free some with `hutch snapshot rm` or `hutch gc`.")


def file_error(number: int | None, message: str | None, path: str | None) -> FileError:
    return _FILE_ERRORS.get(number, FileError)(number, message, path)


def named_file_error(name: str, message: str, path: str | None) -> FileError:
    """Errors travel by name, since their numbers differ between Linux and a client's system."""
    numbers = {known: number for number, known in errno.errorcode.items()}
    return file_error(numbers.get(name, errno.EIO), message, path)


def from_problem(problem: dict[str, Any]) -> HutchError:
    if problem.get("code") == FileError.code:
        return named_file_error(problem["errno"], problem["strerror"], problem["path"])
    return _BY_CODE.get(problem.get("code", ""), HutchError)(problem.get("detail", ""))
