"""Connections to a guest's ports, and tunnels from them."""

from contextlib import AbstractAsyncContextManager
from types import NoneType
from typing import Annotated

from pydantic import Field

from ..guest.ports import MAX_WAITING
from ..models.access import OpenTunnel
from ..wire import Wire
from .channel import Channel
from .sandbox import Sandbox

_Numbers = Annotated[list[Annotated[int, Field(ge=1, lt=1 << 63)]], Field(max_length=MAX_WAITING)]


def connect(sandbox: Sandbox, port: int) -> AbstractAsyncContextManager[Wire]:
    return sandbox.channel.wire("connect", {"port": port})


async def open_tunnel(sandbox: Sandbox, id: str, request: OpenTunnel) -> None:
    await sandbox.channel.call("open_tunnel", {"id": id, **dict(request)}, NoneType)


async def poll_tunnel(sandbox: Sandbox, id: str, cursor: int) -> list[int]:
    numbers: list[int] = await _unnoticed(sandbox).call("poll_tunnel", {"id": id, "cursor": cursor}, _Numbers)
    return numbers


def accept(sandbox: Sandbox, id: str, number: int) -> AbstractAsyncContextManager[Wire]:
    return sandbox.channel.wire("accept", {"id": id, "number": number})


async def close_tunnel(sandbox: Sandbox, id: str) -> None:
    await _unnoticed(sandbox).call("close_tunnel", {"id": id}, NoneType)


def _unnoticed(sandbox: Sandbox) -> Channel:
    """A tunnel that nothing uses neither keeps a sandbox from being idle nor wakes it."""
    if not sandbox.machine:
        raise sandbox.not_running()
    return sandbox.machine.channel
