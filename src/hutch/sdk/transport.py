"""The little that differs between the blocking client and the asynchronous one."""

from collections.abc import Callable, Iterator
from typing import Protocol

Body = bytes | Iterator[bytes] | None
CONNECT_SECONDS = 10


class Interrupted(Exception):
    """The connection could not be made, or was lost."""


class Reply(Protocol):
    status: int

    def header(self, name: str) -> str | None: ...

    async def read(self, size: int) -> bytes:
        """Exactly `size` bytes, or fewer if the body ends there."""

    async def read_some(self) -> bytes:
        """Whatever has come, as soon as anything has. Nothing at the end of the body."""

    async def read_all(self) -> bytes: ...

    def close(self) -> None:
        """Keeps the connection for another request if the body was read to its end."""


class Transport(Protocol):
    async def request(self, method: str, target: str, headers: dict[str, str], body: Body, seconds: float) -> Reply:
        """`seconds` limits each wait for the daemon. An error that `body` raises passes through unchanged."""

    async def sleep(self, seconds: float) -> None: ...

    async def offload[R](self, work: Callable[[], R]) -> R:
        """Runs work that may block, such as writing to the local disk."""
