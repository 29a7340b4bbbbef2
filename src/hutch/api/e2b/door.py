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
from ...operations.tokens import Caller
from ..context import Node
from ..door import Door, Effect, Headers
from . import (
    build_routes,
    builds,
    code,
    files,
    processes,
    sandboxes,
    templates,
    transfers,
    volumes,
    watches,
)
from .credentials import Credentials
from .errors import Unsupported, crashed, refusal
from .notes import made_for_e2b
from .routing import Routes
from .volume_visits import clear_leftovers

# The SDKs drop the path of the sandboxes' URL when they sign one.
_SIGNED = "/files"
_SIGNED_A_SECOND = 100
_STREAMED = re.compile(
    rf"POST ({SANDBOX_PATH})?/files|POST {SANDBOX_PATH}/process\.Process/\w+Input|PUT .*/(file|upload)"
)
# Asking for an upload's URL is the one GET that is a step of a change.
_READS = re.compile(
    rf"GET (?!{API_PATH}/templates/[^/]+/files/).*|POST {SANDBOX_PATH}/[\w.]+/(Stat|ListDir|List|Connect|WatchDir)"
)
_TRICKLES = re.compile(rf"POST {SANDBOX_PATH}/[\w.]+/(SendInput|Update|GetWatcherEvents)")
_BY_OWN_TOKEN = re.compile(rf"{API_PATH}/(volumecontent|template-files)/([^/]+)/\w+")


class E2bDoor(Door):
    name = "e2b"

    def __init__(self, node: Node) -> None:
        self._tokens, self._credentials = node.operations.tokens, Credentials(node)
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

    def identify(self, scope: Scope, headers: Headers) -> Caller | None:
        path, credentials = scope["path"], self._credentials
        if path == _SIGNED or path.startswith(f"{SANDBOX_PATH}/"):
            if path == _SIGNED:
                self._signed.spend(None)
                sandbox, caller = credentials.signer(Request(scope))
            else:
                sandbox, caller = credentials.visitor(headers, path.startswith(f"{SANDBOX_PATH}/contexts"))
            scope["sandbox"], scope["targets"] = sandbox, [sandbox.info.id]
            return caller
        if own := _BY_OWN_TOKEN.fullmatch(path):
            if own[1] == "template-files":
                return credentials.live(self._builds.uploader(own[2]))
            return credentials.holder_of_volume(own[2], headers)
        if not (found := self._tokens.identify(token_in(headers.get(b"x-api-key", b"").decode("latin-1")))):
            raise AuthError("The API key is not this daemon's, or has ended. `hutch e2b env` prints one.")
        return found

    def effect(self, request: str) -> Effect:
        if _READS.fullmatch(request):
            return Effect.NONE
        return Effect.TRICKLE if _TRICKLES.fullmatch(request) else Effect.CHANGE

    def reads_as_it_comes(self, request: str) -> bool:
        return bool(_STREAMED.fullmatch(request))

    def refusal(self, scope: Scope, error: HutchError) -> Response:
        return refusal(error, inside=scope["path"] == _SIGNED or scope["path"].startswith(f"{SANDBOX_PATH}/"))


def _under(prefix: str, groups: list[Routes]) -> list[Route]:
    return [Route(prefix + path, handler, methods=[method]) for group in groups for method, path, handler in group]


async def _refused(request: Request, error: HutchError) -> Response:
    return refusal(error, inside="sandbox" in request.scope)


async def _unroutable(request: Request, error: HTTPException) -> Response:
    """Not a 404, which the SDKs would take for a sandbox or a template that is not there."""
    return refusal(Unsupported(f"{request.method} {request.scope['path'].removeprefix(API_PATH):.200}"), inside=False)
