"""The requests that make up one call on a sandbox."""

import math
import time
from dataclasses import dataclass

from ..models.errors import NotFoundError, PausedError, RewoundError, WaitTimeoutError
from ..models.records import GENERATION
from .client import Client, Query
from .transport import Interrupted, Reply

_LATE_REPLY_SECONDS = 2


@dataclass
class Timeline:
    """A sandbox's generation, as this client last saw it."""

    client: Client
    generation: int

    def visit(self, generation: int | None = None) -> Visit:
        return Visit(self, generation)


class Visit(Client):
    """Its first request takes the sandbox as it finds it. The rest, retries included, wait out a pause, and are
    refused after a restore. Give `generation` if even the first relies on an earlier call, as a cursor does."""

    def __init__(self, timeline: Timeline, generation: int | None) -> None:
        self._timeline, self._client = timeline, timeline.client
        self.generation, self.deadline = generation, math.inf
        # The generation in which what it asks about was known to exist.
        self.subject_since = math.inf
        super().__init__(self._client.endpoint, self._client.transport)
        self.has_answered, self.on_waiting = self._client.has_answered, self._client.on_waiting

    async def open(
        self, method: str, path: str, value: object, query: Query | None, headers: dict[str, str], seconds: float
    ) -> Reply:
        if self.generation is not None:
            headers = headers | {GENERATION: str(self.generation)}
        seconds = min(seconds, max(self.deadline - time.monotonic(), 0) + _LATE_REPLY_SECONDS)
        known = self._timeline.generation if self.generation is None else self.generation
        try:
            reply = await self._client.open(method, path, value, query, headers, seconds)
        except Exception as error:
            waits = isinstance(error, Interrupted) or (isinstance(error, PausedError) and self.waits_out_pauses)
            if waits and time.monotonic() > self.deadline:
                raise WaitTimeoutError("The process has not ended yet.") from None
            if isinstance(error, NotFoundError) and self.subject_since < self._timeline.generation:
                raise RewoundError(f"{error} The sandbox has been restored since it started.") from None
            if not isinstance(error, PausedError):  # It may have had its effect.
                self.generation, self.waits_out_pauses = known, True
            raise
        self.generation = self._timeline.generation = int(reply.header(GENERATION) or known)
        self.waits_out_pauses = True
        return reply
