"""A limit on how often each project may do something."""

import time

from ..models.errors import RateLimitedError

_BURST_SECONDS = 2


class RateLimit:
    def __init__(self, per_second: int, what: str) -> None:
        self._rate, self._what = per_second, what
        # What each has left, and since when.
        self._allowances: dict[str | None, tuple[float, float]] = {}

    def spend(self, project: str | None) -> None:
        now, burst = time.monotonic(), self._rate * _BURST_SECONDS
        left, since = self._allowances.get(project, (burst, now))
        if (left := min(left + (now - since) * self._rate, burst)) < 1:
            raise RateLimitedError(f"The limit is {self._rate} {self._what} a second.")
        self._allowances[project] = left - 1, now
