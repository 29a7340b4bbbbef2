"""Keeps work away from something that is known to be in trouble."""

import time
from collections.abc import Callable


class Circuit:
    """After `limit` failures in a row it is open: it lets one through every `wait` seconds, until one succeeds."""

    def __init__(self, limit: int, wait: float, changed: Callable[[], object] = lambda: None) -> None:
        self._limit, self._wait, self._changed = limit, wait, changed
        self._failures, self._next_trial = 0, 0.0

    @property
    def holding(self) -> bool:
        return self._failures >= self._limit and time.monotonic() < self._next_trial

    def let_through(self) -> None:
        self._next_trial = time.monotonic() + self._wait

    def failed(self, for_good: bool = False) -> None:
        """`for_good` says that the caller has tried as often as it will."""
        self._failures += self._limit if for_good else 1
        self.let_through()

    def succeeded(self) -> None:
        was_open, self._failures = self._failures >= self._limit, 0
        if was_open:
            self._changed()
