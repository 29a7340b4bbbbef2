"""Runs the client's coroutines without an event loop, which works because the blocking transport never suspends."""

from collections.abc import AsyncGenerator, Awaitable, Generator
from typing import TypeVar

R = TypeVar("R")


def drive(awaitable: Awaitable[R]) -> R:
    try:
        next(awaitable.__await__())
    except StopIteration as finished:
        result: R = finished.value
        return result
    raise RuntimeError("A blocking call was given an asynchronous connection.")


def drive_each(source: AsyncGenerator[R, None]) -> Generator[R, None, None]:
    try:
        while True:
            yield drive(anext(source))
    except StopAsyncIteration:
        return
    finally:
        drive(source.aclose())
