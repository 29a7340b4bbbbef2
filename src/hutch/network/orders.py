"""What the daemon tells the egress process, and hears back: JSON, one message to a line."""

import json
from typing import Any, NotRequired, TypedDict

LONGEST_LINE = 256 << 20
# Where a guest's rclone finds its buckets, at the hub's address.
BUCKET_PORT = 9000


class Settings(TypedDict):
    """`certificates` are trusted upstream, besides the host's own."""

    resolvers: list[str]
    proxy: str | None
    no_proxy: list[str]
    mirrors: dict[str, str]
    certificates: str
    authority: str


class Rules(TypedDict):
    """If there is an `opening`, a private address has to be named there too."""

    allow: list[str]
    deny: list[str]
    opening: NotRequired[list[str] | None]
    bandwidth: NotRequired[int | None]


class Secret(TypedDict):
    value: str
    placeholder: str
    hosts: list[str]
    headers: list[str]


class Bucket(TypedDict):
    bucket: str
    prefix: str
    endpoint: str
    region: str
    read_only: bool
    public_only: bool
    access_key: str | None
    secret_key: str | None
    session_token: str | None


class Grant(TypedDict):
    """What one link may do. `secrets` are keys among all that there are, and `buckets` are by the ids of mounts."""

    sandbox: str
    parent: str | None
    rules: Rules
    secrets: list[str]
    buckets: dict[str, Bucket]


def line(order: str, **arguments: Any) -> bytes:
    return json.dumps([order, arguments]).encode() + b"\n"
