"""The native API: who may call it, its routes, and how each kind of error is answered."""

import asyncio
import re

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Scope

from ..models.errors import AuthError, HutchError, InvalidError, NotFoundError
from ..models.fields import explain
from ..operations.status import VERSION
from ..operations.tokens import Caller, Tokens
from ..telemetry.logs import log
from ..telemetry.metrics import ERRORS
from .dashboard import routes as dashboard
from .door import Door, Effect, Headers
from .mcp.route import McpRoute
from .replies import Json, problem
from .routes import (
    code,
    files,
    images,
    node,
    pools,
    ports,
    processes,
    sandboxes,
    secrets,
    snapshots,
    storage,
    tasks,
    team,
)

_PROBLEM = {
    "description": "An RFC 9457 problem. Its `code` names the kind.",
    "content": {"application/problem+json": {}},
}
_MCP = "/mcp"
_PUBLIC = re.compile(r"/|/healthz|/readyz|/dashboard/.*")
# Each of MCP's tools says for itself whether it only reads.
_READS = re.compile(r"(GET|HEAD) .*|POST (/mcp|/api/v1/task-check|/api/v1/dashboard/tickets|/dashboard/sessions)")
_TRICKLES = re.compile(r"\w+ /api/v1/sandboxes/[^/]+/(lease|ports/\d+|tunnels/[^/]+/\d+|processes/[^/]+/(stdin|size))")
_UPLOADS = re.compile(r"PUT /api/v1/sandboxes/[^/]+/files/(content|tree)|POST /api/v1/uploads")
_REFUSED = "The token is {}. Set HUTCH_TOKEN, or send `Authorization: Bearer`. `hutch token create` makes one."


class NativeDoor(Door):
    name = "api"

    def __init__(self, tokens: Tokens) -> None:
        self.app, self._tokens = make_app(), tokens

    def identify(self, scope: Scope, headers: Headers) -> Caller | None:
        # Only a Unix socket has no port, and only root can open ours.
        if scope["server"] and scope["server"][1] is None:
            return self._tokens.root
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        caller = self._tokens.identify(token.strip()) if scheme.lower() == b"bearer" else None
        if not caller and not _PUBLIC.fullmatch(scope["path"]):
            raise AuthError(_REFUSED.format("wrong, expired or revoked" if b"authorization" in headers else "missing"))
        return caller

    def effect(self, request: str) -> Effect:
        if _READS.fullmatch(request):
            return Effect.NONE
        return Effect.TRICKLE if _TRICKLES.fullmatch(request) else Effect.CHANGE

    def reads_as_it_comes(self, request: str) -> bool:
        return bool(_UPLOADS.fullmatch(request))

    def refusal(self, scope: Scope, error: HutchError) -> Response:
        if scope["path"] == _MCP and not isinstance(error, AuthError):  # Its clients show no other form.
            return Json({"jsonrpc": "2.0", "id": None, "error": {"code": -32600, "message": str(error)}}, error.status)
        return problem(error)


def make_app() -> FastAPI:
    app = FastAPI(
        title="Hutch",
        version=VERSION,
        openapi_url="/api/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"4XX": _PROBLEM, "5XX": _PROBLEM},
        exception_handlers={
            HutchError: _refused,
            RequestValidationError: _invalid,
            HTTPException: _unroutable,
            Exception: _crashed,
        },
    )
    # Routes are tried in order, so the busiest come first.
    for module in (processes, sandboxes, files, code, tasks, snapshots, ports, pools, images, secrets, storage, team):
        app.include_router(module.router, prefix="/api/v1")
    app.include_router(node.router)
    app.include_router(dashboard.router)
    app.state.vendoring = asyncio.Lock()
    app.router.add_route(_MCP, McpRoute(), include_in_schema=False)  # type: ignore[arg-type]
    return app


async def _refused(request: Request, error: HutchError) -> Response:
    if error.status >= 500:
        log.warning("request failed", path=request.scope["path"], error=str(error), of=request.scope.get("targets"))
        ERRORS.labels("api", request.scope["endpoint"].__name__, error.code).inc()
    return problem(error)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    if isinstance(error.body, bytes):
        return problem(InvalidError("Send the body as JSON, with `Content-Type: application/json`."))
    first = error.errors()[0]
    if first["type"] == "json_invalid":
        return problem(InvalidError(f"The body is not JSON: {first['ctx']['error']}, at {first['loc'][-1]}."))
    if first["loc"] == ("body",) and first["type"] == "missing":
        return problem(InvalidError("The request needs a JSON body."))
    return problem(InvalidError(explain(error.errors())))


async def _unroutable(request: Request, error: HTTPException) -> Response:
    refusal = (NotFoundError if error.status_code == 404 else InvalidError)(
        "The body is not JSON, or is nested too deeply."
        if error.status_code == 400
        else f"There is no route {request.method} {request.scope['path'][:200]}."
    )
    refusal.status = error.status_code
    return Json(refusal.to_problem(), error.status_code, error.headers, "application/problem+json")


async def _crashed(request: Request, error: Exception) -> Response:
    return problem(HutchError(f"The daemon hit a bug ({type(error).__name__}). Its log has the details."))
