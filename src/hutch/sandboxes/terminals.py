"""Hangs up a terminal whose client has gone without detaching."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator
from types import NoneType
from typing import Annotated

from pydantic import Field

from ..host.backoff import attempts
from ..models.errors import HutchError, UnavailableError
from ..models.fields import ClientId
from .background import Background
from .channel import Channel
from .sandbox import Sandbox

GRACE_SECONDS = 5
_GRACE_AFTER_RESTART_SECONDS = 15
_Viewers = Annotated[list[tuple[ClientId, ClientId]], Field(max_length=1000)]


class Terminals:
    """The agent knows who holds each terminal. The daemon knows only who is connected to it now."""

    def __init__(self, background: Background) -> None:
        self._background = background
        self._connected: Counter[tuple[str, str]] = Counter()
        self._hangups: dict[tuple[str, str], asyncio.Task[None]] = {}

    @contextlib.contextmanager
    def connected(self, sandbox: Sandbox, process: str, viewer: str | None) -> Iterator[None]:
        if not viewer:
            yield
            return
        key = sandbox.info.id, viewer
        self._connected[key] += 1
        if hangup := self._hangups.pop(key, None):
            hangup.cancel()
        try:
            yield
        finally:
            self._connected[key] -= 1
            if not self._connected[key]:
                del self._connected[key]
                self.expect(sandbox, process, viewer)

    def expect(self, sandbox: Sandbox, process: str, viewer: str | None, grace: float = GRACE_SECONDS) -> None:
        """Starts the grace of a viewer that is not connected."""
        if viewer and (key := (sandbox.info.id, viewer)) not in self._connected and key not in self._hangups:
            self._hangups[key] = self._background.start(self._hang_up(sandbox, process, viewer, grace))

    async def detach(self, sandbox: Sandbox, process: str, viewer: str) -> None:
        await _viewer_left(sandbox.channel, process, viewer, detached=True)

    async def await_viewers(self, sandbox: Sandbox) -> None:
        """After a restart or a pause, gives each of a sandbox's viewers time to come back."""
        async for _ in attempts(600, first=1, longest=30):
            with contextlib.suppress(UnavailableError):
                viewers = await sandbox.machine.channel.call("viewers", {}, _Viewers) if sandbox.machine else []
                for process, viewer in viewers:
                    self.expect(sandbox, process, viewer, _GRACE_AFTER_RESTART_SECONDS)
                return

    async def _hang_up(self, sandbox: Sandbox, process: str, viewer: str, grace: float) -> None:
        await asyncio.sleep(grace)
        with contextlib.suppress(HutchError):  # The process or the sandbox has already gone.
            async for _ in attempts(600, first=1, longest=30):
                with contextlib.suppress(UnavailableError):
                    if sandbox.machine:  # A paused one is not woken for this: its viewers are awaited afresh.
                        await _viewer_left(sandbox.machine.channel, process, viewer, detached=False)
                    break
        del self._hangups[sandbox.info.id, viewer]


async def _viewer_left(channel: Channel, process: str, viewer: str, detached: bool) -> None:
    arguments = {"id": process, "viewer": viewer, "detached": detached}
    await channel.call("viewer_left", arguments, NoneType, urgent=True)
