"""The forms of the options that say what a sandbox may reach."""

from collections.abc import Sequence
from typing import Literal, Required, TypedDict


class Rules(TypedDict, total=False):
    """What is left out stays as it was. `bandwidth` is in bytes a second, each way."""

    allow: Sequence[str]
    deny: Sequence[str]
    bandwidth: int | str | None


Network = Literal["public", "none"] | Rules


class BucketOptions(TypedDict, total=False):
    """Without an `endpoint` it is on AWS. Without keys, requests are not signed."""

    endpoint: str | None
    region: str
    read_only: bool
    access_key: str | None
    secret_key: str | None
    session_token: str | None


class Bucket(BucketOptions, total=False):
    url: Required[str]
