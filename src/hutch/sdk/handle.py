"""What the SDK's top-level classes have in common."""

from collections.abc import Mapping
from typing import Any, Protocol, TypedDict

from .client import Client, async_client, new_id
from .endpoint import Endpoint

Duration = float | str


class Connection(TypedDict, total=False):
    """These take the place of HUTCH_URL and HUTCH_TOKEN."""

    url: str | None
    token: str | None


class HasId(Protocol):
    id: str


class Connected:
    """The blocking classes replace `_make_client`."""

    _make_client = staticmethod(async_client)

    @classmethod
    def _connect(cls, connection: Connection) -> Client:
        return cls._make_client(Endpoint.find(**connection))


def reference_to(thing: str | HasId) -> str:
    return getattr(thing, "id", thing)  # type: ignore[arg-type]


def tag_query(tags: Mapping[str, str] | None) -> list[str]:
    return [f"{key}={value}" for key, value in (tags or {}).items()]


async def create(client: Client, path: str, options: Mapping[str, object]) -> Any:
    """Posts the options that are set, once however often the request has to be sent."""
    request = {k: dict(v) if isinstance(v, Mapping) else v for k, v in options.items() if v is not None}
    return await client.call("POST", path, request, headers={"Idempotency-Key": new_id() + new_id()})
