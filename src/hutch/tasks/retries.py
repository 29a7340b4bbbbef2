"""Trying again."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from ..host.config import Retry
from ..telemetry.metrics import RETRIED
from .failure import Failure, Passing

if TYPE_CHECKING:
    from .task import Task

_JITTER = 0.15


def delay(policy: Retry, failures: int) -> float:
    return min(policy.first * 2.0 ** min(failures - 1, 50), policy.longest) * random.uniform(1 - _JITTER, 1 + _JITTER)


async def retrying[R](
    task: Task, operation: str, policy: Retry, work: Callable[[int], Awaitable[R]], attempt: int = 0
) -> R:
    """`work` is given the number of the try, and is tried again after a Passing."""
    with task.report.operation(operation, attempt or None):
        return await _retry(policy, work, operation, partial(task.log.note, "retry", attempt=attempt))


async def _retry[R](
    policy: Retry, work: Callable[[int], Awaitable[R]], operation: str, note: Callable[[str], object]
) -> R:
    for number in count(1):
        try:
            return await work(number)
        except Passing as failure:
            if number >= policy.attempts:
                raise Failure(failure.kind, f"{failure} (tried {number} times)" if number > 1 else failure) from None
            seconds = delay(policy, number)
            RETRIED.labels(operation).inc()
            note(f"trying again in {seconds:.1f} s: {failure}")
        await asyncio.sleep(seconds)
    raise AssertionError
