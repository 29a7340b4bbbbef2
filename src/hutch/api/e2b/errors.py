"""Hutch's errors in the forms from which the SDKs choose their exceptions."""

import errno

from starlette.requests import Request
from starlette.responses import Response

from ...models.errors import FileError, HutchError, NotRunningError, PausedError
from ...telemetry.logs import log
from ..replies import Json

# The SDKs look for these words.
_GONE = "The sandbox was not found"
_CONNECT_CODES = {
    400: "invalid_argument",
    401: "unauthenticated",
    403: "permission_denied",
    404: "not_found",
    409: "failed_precondition",
    413: "invalid_argument",
    429: "resource_exhausted",
    502: "unavailable",
}


class Unsupported(HutchError):
    code, status = "unsupported", 400

    def __init__(self, what: str) -> None:
        super().__init__(f"Hutch does not support {what}.")


def gone() -> NotRunningError:
    return NotRunningError("It has been killed, or has reached its timeout.")


def refusal(error: HutchError, inside: bool) -> Response:
    """`inside` is for a call on a sandbox's commands, files or code."""
    status = _status(error, inside)
    if error.status >= 500:
        log.warning("request failed", interface="e2b", error=str(error))
    message = f"{_GONE}. {error}" if status == 502 else str(error)
    return Json(
        {"code": status, "message": message}, status, {"Retry-After": str(wait)} if (wait := error.retry_after) else {}
    )


def connect_error(error: HutchError, under_way: bool = False) -> tuple[int, dict[str, str]]:
    """Of a call that is `under_way`, the SDKs ask for themselves whether the sandbox has gone."""
    status = _status(error, inside=True)
    code = "already_exists" if isinstance(error, FileExistsError) else _CONNECT_CODES.get(status, "internal")
    return status, {"code": code, "message": f"{_GONE}. {error}" if status == 502 and not under_way else str(error)}


async def crashed(request: Request, error: Exception) -> Response:
    return refusal(HutchError(f"The daemon hit a bug ({type(error).__name__}). Its log has the details."), False)


def _status(error: HutchError, inside: bool) -> int:
    if isinstance(error, NotRunningError):
        return 502 if inside else 409 if isinstance(error, PausedError) else 404
    if isinstance(error, FileError):
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return 507 if full else 400 if error.status == 409 and error.errno != errno.EEXIST else error.status
    # To them a 502 would mean that it has gone.
    return {422: 400, 502: 500}.get(error.status, error.status)
