"""What a route gets from its request."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import Header, Query, Request, params
from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect, HTTPConnection

from ..host.cache import Cache
from ..models.errors import InvalidError, RewoundError
from ..models.fields import MAX_OFFSET, GuestPath, explain
from ..models.records import GENERATION
from ..models.team import Role
from ..operations.service import Operations
from ..operations.tokens import Caller
from ..sandboxes.sandbox import Sandbox
from ..sandboxes.service import Sandboxes
from ..tasks.service import Tasks

Offset = Annotated[int, Query(ge=0, le=MAX_OFFSET)]
PageSize = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[int | None, Query(ge=0, le=MAX_OFFSET)]
IdempotencyKey = Annotated[str | None, Header(min_length=1, max_length=255)]
TagFilter = Annotated[list[str], Query(max_length=64, default_factory=list, description="KEY=VALUE; all must match")]
_GUEST_PATH: TypeAdapter[str] = TypeAdapter(GuestPath)


@dataclass(frozen=True)
class Node:
    """`previews` is the pattern of their URLs."""

    sandboxes: Sandboxes
    tasks: Tasks
    operations: Operations
    cache: Cache
    url: str | None
    previews: str
    shut_down: Callable[[], None]


def node(request: HTTPConnection) -> Node:
    found: Node = request.scope["node"]
    return found


def service(request: HTTPConnection) -> Sandboxes:
    return node(request).sandboxes


def caller(request: HTTPConnection) -> Caller:
    found: Caller = request.scope["caller"]
    return found


def project(request: HTTPConnection) -> str:
    return caller(request).project


def acted_on(request: HTTPConnection, *ids: str) -> None:
    """For the audit log."""
    request.scope.setdefault("targets", []).extend(ids)


def _requiring(role: Role, of_the_host: bool = False) -> params.Depends:
    async def check(request: Request) -> None:
        caller(request).require(role, of_the_host)

    return params.Depends(check)


USER, ADMIN = _requiring("user"), _requiring("admin")
OBSERVER, OPERATOR = _requiring("read-only", of_the_host=True), _requiring("admin", of_the_host=True)


async def find(request: HTTPConnection, sandbox: str) -> Sandbox:
    found = await service(request).directory.find(project(request), sandbox)
    acted_on(request, found.info.id)
    return found


async def reach(request: HTTPConnection, reference: str) -> Sandbox:
    """A sandbox that takes calls, in the generation that the request names. One that paused by itself wakes."""
    sandbox = await find(request, reference)
    await sandbox.channel.reach()
    request.scope["generation"] = generation = str(sandbox.info.generation)
    if (named := request.headers.get(GENERATION, generation)) != generation:
        raise RewoundError(f"Sandbox {sandbox.label} has been restored since generation {named:.20} of this request.")
    return sandbox


def file_name(request: Request, parameter: str = "path") -> str:
    """Read from the raw query, because Starlette replaces the bytes of a name that are not UTF-8."""
    query = parse_qs(request.scope["query_string"].decode(errors="surrogateescape"), errors="surrogateescape")
    try:
        return _GUEST_PATH.validate_python(query.get(parameter, [""])[-1])
    except ValidationError as error:
        raise InvalidError(f"{parameter}: {explain(error.errors())}") from None


def tags_of(wanted: list[str]) -> dict[str, str]:
    tags = {key: value for key, equals, value in (each.partition("=") for each in wanted) if equals}
    if len(tags) != len(set(wanted)):
        raise InvalidError("tag: must be KEY=VALUE, with each key once")
    return tags


async def body(request: Request) -> AsyncIterator[bytes]:
    try:
        async for data in request.stream():
            yield data
    except ClientDisconnect:
        raise InvalidError("The request ended before its body did.") from None
