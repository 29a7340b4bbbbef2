"""What is kept about a sandbox that was made through this interface, which sees no others."""

from dataclasses import dataclass
from typing import Any

from starlette.requests import Request

from ...models.errors import NotFoundError
from ...sandboxes.sandbox import Sandbox
from ...sandboxes.service import Sandboxes
from ..context import acted_on, project, service

_NAME = "e2b"
_SHORTEST_AFTER_WAKING = 300


@dataclass
class Notes:
    """`network` and `internet` are as they were given. `workdir` is None where commands start in their user's home."""

    template: str
    metadata: dict[str, str]
    user: str
    workdir: str | None
    timeout: int
    auto_resume: bool
    network: dict[str, Any]
    internet: bool | None

    @property
    def annotations(self) -> dict[str, object]:
        return {_NAME: vars(self)}


def notes_of(sandbox: Sandbox) -> Notes:
    return Notes(**sandbox.record.annotations[_NAME])


def made_for_e2b(sandbox: Sandbox) -> bool:
    return _NAME in sandbox.record.annotations


def is_live(sandbox: Sandbox) -> bool:
    return made_for_e2b(sandbox) and sandbox.info.state in ("running", "paused")


def paused_until_resumed(sandbox: Sandbox) -> bool:
    return sandbox.info.paused_by in ("request", "ttl")


def find(request: Request, failed_too: bool = False) -> Sandbox:
    sandbox = service(request).directory.get(id := request.path_params["sandbox"])
    if not sandbox or sandbox.info.project != project(request) or not made_for_e2b(sandbox):
        raise NotFoundError(f"There is no sandbox {id!r:.80}.")
    acted_on(request, id)
    if not (failed_too or is_live(sandbox)):
        raise sandbox.not_running()
    return sandbox


async def wake(sandboxes: Sandboxes, sandbox: Sandbox, may_resume: bool = True) -> None:
    """Raises unless it then takes calls."""
    if may_resume and paused_until_resumed(sandbox) and (notes := notes_of(sandbox)).auto_resume:
        await sandboxes.pauses.resume(sandbox, max(notes.timeout, _SHORTEST_AFTER_WAKING))
    await sandbox.channel.reach()
