"""Trying again."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from itertools import count

from ..host.config import Retry
from .failure import Failure, Passing

_JITTER = 0.15


def delay(policy: Retry, failures: int) -> float:
    return min(policy.first * 2.0 ** min(failures - 1, 50), policy.longest) * random.uniform(1 - _JITTER, 1 + _JITTER)


async def retrying[R](policy: Retry, work: Callable[[int], Awaitable[R]], note: Callable[[str, str], object]) -> R:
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
