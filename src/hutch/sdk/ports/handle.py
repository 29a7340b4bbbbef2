"""What a caller holds of a forward or a tunnel."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Self

from ...models.errors import HutchError
from ..transport import Transport

if TYPE_CHECKING:
    from .carrier import Carrier

# Told, on another thread, of each connection that could not be made.
OnError = Callable[[HutchError], object]
_POLL_SECONDS = 0.1


class AsyncPortLink:
    """A forward or a tunnel. It runs on a thread of its own until it is closed, or its sandbox is gone.

    `host` and `port` are where it listens: on this machine for a forward, and in the sandbox for a tunnel.
    """

    def __init__(self, transport: Transport, carrier: Carrier) -> None:
        self.host, self.port = carrier.address
        self._transport, self._carrier = transport, carrier

    def __repr__(self) -> str:
        return f"<PortLink {self.host}:{self.port}>"

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"

    async def wait(self) -> None:
        """Until it is closed. Raises if it ended by itself."""
        while self._carrier.is_alive():
            await self._transport.sleep(_POLL_SECONDS)
        if self._carrier.failure:
            raise self._carrier.failure

    async def close(self) -> None:
        """Resets the connections that are still open. Works again."""
        await self._transport.offload(self._carrier.stop)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
