"""Trying again, and not trying while the other side is known to be in trouble."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from itertools import count
from typing import TypeVar

from ..host.config import Retry
from .failure import Failure, Passing

R = TypeVar("R")
_JITTER = 0.15


def delay(policy: Retry, failures: int) -> float:
    return min(policy.first * 2.0 ** min(failures - 1, 50), policy.longest) * random.uniform(1 - _JITTER, 1 + _JITTER)


async def retrying(policy: Retry, work: Callable[[int], Awaitable[R]], note: Callable[[str, str], object]) -> R:
    """`work` is given the number of the try, and is tried again after a Passing."""
    for number in count(1):
        try:
            return await work(number)
        except Passing as failure:
            if number >= policy.attempts:
                raise Failure(failure.kind, f"{failure} (tried {number} times)" if number > 1 else failure) from None
            seconds = delay(policy, number)
            note("retry", f"trying again in {seconds:.1f} s: {failure}")
        await asyncio.sleep(seconds)
    raise AssertionError


class Circuit:
    """After `limit` failures in a row it is open: it lets one through every `wait` seconds, until one succeeds."""

    def __init__(self, limit: int, wait: float, changed: Callable[[], object]) -> None:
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
