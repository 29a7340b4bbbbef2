"""E2B's routes, and who may call each."""

import re

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Scope

from ...host.rates import RateLimit
from ...models.e2b import API_PATH, SANDBOX_PATH, token_in
from ...models.errors import AuthError, HutchError
from ..context import Node
from ..door import Door, Headers, Tokens
from . import (
    build_routes,
    builds,
    code,
    credentials,
    files,
    processes,
    sandboxes,
    templates,
    transfers,
    volumes,
    watches,
)
from .errors import Unsupported, crashed, gone, refusal
from .notes import made_for_e2b
from .routing import Routes
from .volume_visits import clear_leftovers

# The SDKs drop the path of the sandboxes' URL when they sign one.
_SIGNED = "/files"
_SIGNED_A_SECOND = 100
_STREAMED = re.compile(
    rf"POST ({SANDBOX_PATH})?/files|POST {SANDBOX_PATH}/process\.Process/\w+Input|PUT .*/(file|upload)"
)
_BY_OWN_TOKEN = re.compile(rf"{API_PATH}/(volumecontent|template-files)/([^/]+)/\w+")


class E2bDoor(Door):
    def __init__(self, node: Node, project_of: Tokens) -> None:
        self._sandboxes, self._project_of = node.sandboxes, project_of
        self._signed = RateLimit(_SIGNED_A_SECOND, "signed URLs")  # Each is tried against every sandbox.
        self._builds = builds.TemplateBuilds(node.sandboxes)
        handlers = {HutchError: _refused, HTTPException: _unroutable, Exception: crashed}
        self.app = Starlette(routes=self.routes(), exception_handlers=handlers)  # type: ignore[arg-type]
        self.app.router.redirect_slashes = False
        self.app.state.builds = self._builds
        clear_leftovers(node.sandboxes)
        for sandbox in filter(made_for_e2b, node.sandboxes.directory):
            node.sandboxes.usage.follow(sandbox)

    @staticmethod
    def routes() -> list[Route]:
        inside = [processes.routes, files.routes, transfers.routes, watches.routes, code.routes]
        outside = [sandboxes.routes, templates.routes, build_routes.routes, volumes.routes]
        return [*_under(SANDBOX_PATH, inside), *_under(API_PATH, outside), *_under("", [transfers.routes])]

    @staticmethod
    def serves(scope: Scope) -> bool:
        path: str = scope["path"]
        return (path.startswith(f"{API_PATH}/") or path == _SIGNED) and "method" in scope

    def identify(self, scope: Scope, headers: Headers) -> str | None:
        path, sandboxes = scope["path"], self._sandboxes
        if path == _SIGNED:
            self._signed.spend(None)
            scope["sandbox"] = sandbox = credentials.signer(sandboxes, Request(scope))
            return sandbox.info.project
        if path.startswith(f"{SANDBOX_PATH}/"):
            id = credentials.admitted(sandboxes.keyring, headers, path.startswith(f"{SANDBOX_PATH}/contexts"))
            if not (found := sandboxes.directory.get(id)):
                raise gone()
            scope["sandbox"] = found
            return found.info.project
        if own := _BY_OWN_TOKEN.fullmatch(path):
            if own[1] == "template-files":
                return self._builds.project_of_upload(own[2])
            return credentials.project_of_volume(sandboxes, own[2], headers)
        if not (project := self._project_of(token_in(headers.get(b"x-api-key", b"").decode("latin-1")))):
            raise AuthError("The API key is not this daemon's. `hutch e2b env` prints one.")
        return project

    def reads_as_it_comes(self, scope: Scope) -> bool:
        return bool(_STREAMED.fullmatch(f"{scope['method']} {scope['path']}"))

    def refusal(self, scope: Scope, error: HutchError) -> Response:
        return refusal(error, inside=scope["path"] == _SIGNED or scope["path"].startswith(f"{SANDBOX_PATH}/"))


def _under(prefix: str, groups: list[Routes]) -> list[Route]:
    return [Route(prefix + path, handler, methods=[method]) for group in groups for method, path, handler in group]


async def _refused(request: Request, error: HutchError) -> Response:
    return refusal(error, inside="sandbox" in request.scope)


async def _unroutable(request: Request, error: HTTPException) -> Response:
    """Not a 404, which the SDKs would take for a sandbox or a template that is not there."""
    return refusal(Unsupported(f"{request.method} {request.scope['path'].removeprefix(API_PATH):.200}"), inside=False)
