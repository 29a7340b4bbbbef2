"""Requests of commands that have no class in the SDK."""

from typing import Any

from ..models.errors import HostError
from ..sdk.client import Query, blocking_client
from ..sdk.drive import drive
from ..sdk.endpoint import Endpoint
from .local_daemon import ensure_daemon


def call(method: str, path: str, body: object = None, query: Query | None = None) -> Any:
    ensure_daemon()
    return drive(blocking_client(Endpoint.find()).call(method, path, body, query=query))


def daemon_url() -> str:
    """For programs that cannot use its socket."""
    status = call("GET", "/status")
    if not (url := Endpoint.find().url or status["url"]):
        raise HostError("The daemon has no TCP port, as its usual one was taken. Set HUTCH_PORT, and restart it.")
    return str(url)
