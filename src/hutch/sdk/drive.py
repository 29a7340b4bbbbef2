"""Runs the client's coroutines without an event loop, which works because the blocking transport never suspends."""

from collections.abc import AsyncGenerator, Awaitable, Generator


def drive[R](awaitable: Awaitable[R]) -> R:
    try:
        next(awaitable.__await__())
    except StopIteration as finished:
        result: R = finished.value
        return result
    raise RuntimeError("A blocking call was given an asynchronous connection.")


def drive_each[R](source: AsyncGenerator[R]) -> Generator[R]:
    try:
        while True:
            yield drive(anext(source))
    except StopAsyncIteration:
        return
    finally:
        drive(source.aclose())
