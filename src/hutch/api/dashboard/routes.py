"""The dashboard's files, and signing in.

A browser's credential is a token that its page keeps and sends itself. A cookie would also go to every other port of
the host, such as one that `hutch forward` leads into a sandbox, and would let another site drive the API.
"""

import asyncio
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from fastapi import APIRouter, Request, Response

from ...models.errors import AuthError, HostError, NotFoundError, RateLimitedError
from ...models.fields import Reference
from ...models.fields import Request as Body
from ...operations.tokens import Caller
from ..context import caller, node
from ..replies import Json
from .vendor import vendored

router = APIRouter(tags=["dashboard"])
_STATIC = Path(__file__).with_name("static")
_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_TICKET_SECONDS, _MOST_TICKETS = 300, 100
# The terminal sets the colours of cells in attributes.
_POLICY = (
    "default-src 'none'; script-src 'self' 'nonce-{nonce}'; style-src 'self' 'nonce-{nonce}'; "
    "style-src-attr 'unsafe-inline'; img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
# For each, whom it signs in and when it ends.
_tickets: dict[str, tuple[Caller, float]] = {}


class SignIn(Body):
    ticket: Reference


@dataclass
class Ticket:
    ticket: str


@dataclass
class Session:
    token: str


@router.post("/api/v1/dashboard/tickets", status_code=201, response_model=Ticket)
async def issue_ticket(request: Request) -> Response:
    """It signs one browser in, within 5 minutes, at `/#ticket=TICKET`."""
    await _vendor(request)  # So that a failure shows where it can be read.
    for old in [ticket for ticket, (_, ends) in _tickets.items() if ends < time.monotonic()]:
        del _tickets[old]
    if sum(each.id == caller(request).id for each, _ in _tickets.values()) >= _MOST_TICKETS:
        raise RateLimitedError(f"This token has {_MOST_TICKETS} tickets that have not been used.")
    _tickets[ticket := secrets.token_urlsafe(32)] = caller(request), time.monotonic() + _TICKET_SECONDS
    return Json(Ticket(ticket), 201)


@router.post("/dashboard/sessions", status_code=201, response_model=Session, include_in_schema=False)
async def sign_in(request: Request, shown: SignIn) -> Response:
    holder, ends = _tickets.pop(shown.ticket, (None, 0))
    if not holder or ends < time.monotonic():
        raise AuthError("This link has been used, or has expired. Ask for another.")
    request.scope["auditing"].record({**request.scope, "caller": holder}, "api", "sign_in", 201)
    return Json(Session(node(request).operations.tokens.session_for(holder)), 201)


@router.get("/", include_in_schema=False)
async def get_page(request: Request) -> Response:
    try:
        await _vendor(request)
    except HostError:  # Its text may name a mirror, with a password.
        return Response(
            "The dashboard's code cannot be downloaded. `hutch dashboard` says why.", 503, _HEADERS, "text/plain"
        )
    nonce = secrets.token_urlsafe(16)
    headers = _HEADERS | {"Content-Security-Policy": _POLICY.format(nonce=nonce), "Cache-Control": "no-store"}
    return Response((_STATIC / "index.html").read_text().replace("{nonce}", nonce), 200, headers, "text/html")


@router.get("/dashboard/{file}", include_in_schema=False)
async def get_own_file(file: str) -> Response:
    return _file(_STATIC, file)


@router.get("/dashboard/vendor/{file}", include_in_schema=False)
async def get_vendored_file(request: Request, file: str) -> Response:
    try:
        return _file(await _vendor(request), file)
    except HostError:
        return Response(status_code=503)


async def _vendor(request: Request) -> Path:
    daemon = node(request)
    async with request.app.state.vendoring:  # Or callers with no token could take every thread while a download hangs.
        return await asyncio.to_thread(vendored, daemon.cache, daemon.sandboxes.config.tasks.npm_registry)


def _file(directory: Path, name: str) -> Response:
    if (
        not (path := next((each for each in directory.iterdir() if each.name == name), None))
        or path.suffix not in _TYPES
    ):
        raise NotFoundError(f"The dashboard has no file {name!r:.80}.")
    return Response(path.read_bytes(), 200, _HEADERS, _TYPES[path.suffix])
