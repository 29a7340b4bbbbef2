"""What a route gets from its request."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Annotated
from urllib.parse import parse_qs

from fastapi import Query, Request
from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect

from ..models.errors import InvalidError
from ..models.requests import MAX_OFFSET, GuestPath, explain
from ..sandboxes.sandbox import Sandbox
from ..sandboxes.service import Sandboxes

Offset = Annotated[int, Query(ge=0, le=MAX_OFFSET)]
_GUEST_PATH: TypeAdapter[str] = TypeAdapter(GuestPath)


@dataclass(frozen=True)
class Node:
    sandboxes: Sandboxes
    url: str | None
    shut_down: Callable[[], None]


def node(request: Request) -> Node:
    found: Node = request.scope["node"]
    return found


def service(request: Request) -> Sandboxes:
    return node(request).sandboxes


def project(request: Request) -> str:
    return str(request.scope["project"])


async def find(request: Request, sandbox: str) -> Sandbox:
    return await service(request).directory.find(project(request), sandbox)


def file_name(request: Request, parameter: str = "path") -> str:
    """Read from the raw query, because Starlette replaces the bytes of a name that are not UTF-8."""
    query = parse_qs(request.scope["query_string"].decode(errors="surrogateescape"), errors="surrogateescape")
    try:
        return _GUEST_PATH.validate_python(query.get(parameter, [""])[-1])
    except ValidationError as error:
        raise InvalidError(f"{parameter}: {explain(error.errors())}") from None


async def body(request: Request) -> AsyncIterator[bytes]:
    try:
        async for data in request.stream():
            yield data
    except ClientDisconnect:
        raise InvalidError("The request ended before its body did.") from None
