"""One call on a sandbox's commands, files or code: as whom, and where relative paths start."""

import asyncio
import base64
import posixpath
from dataclasses import dataclass

from starlette.requests import Request

from ...models.errors import InvalidError
from ...models.fields import GuestPath, User
from ...models.fields import Request as Native
from ...sandboxes import processes
from ...sandboxes.sandbox import Sandbox
from ..context import caller, service
from .catalog import HOME, USER
from .notes import Notes, notes_of, wake
from .routing import native
from .sudo import give_sudo


class _Access(Native):
    path: GuestPath
    user: User


@dataclass
class Visit:
    request: Request
    sandbox: Sandbox
    notes: Notes
    user: str

    @classmethod
    async def begin(cls, request: Request) -> Visit:
        await wake(service(request), sandbox := request.scope["sandbox"], caller(request).role != "read-only")
        if not (giving := give_sudo(sandbox, service(request).background)).done():
            await asyncio.shield(giving)
        scheme, _, login = request.headers.get("authorization", "").partition(" ")
        try:
            named = base64.b64decode(login).decode().removesuffix(":") if scheme == "Basic" else None
        except ValueError:
            raise InvalidError("The Authorization header names no user.") from None
        notes = notes_of(sandbox)
        return cls(request, sandbox, notes, request.query_params.get("username") or named or notes.user)

    @property
    def env(self) -> dict[str, str]:
        return {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": self.sandbox.info.id, "E2B_TEMPLATE_ID": self.notes.template}

    async def resolve(self, path: str | None) -> str:
        """A relative path starts from the user's home, and none at all is where commands start."""
        path = path or self.notes.workdir or "~"
        if not path.startswith("/"):
            known = self.user == self.notes.user == USER and not self.notes.workdir
            home = HOME if known else await processes.home_of(self.sandbox, self.user)
            path = posixpath.join(home, path[1:].lstrip("/") if path.partition("/")[0] == "~" else path)
        return native(_Access, path=posixpath.normpath(path), user=self.user).path
