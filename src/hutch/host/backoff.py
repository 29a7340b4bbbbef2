"""For the few things that give no event to wait on."""

import asyncio
import time
from collections.abc import AsyncIterator


async def attempts(seconds: float, first: float = 0.001, longest: float = 0.05) -> AsyncIterator[None]:
    """Yields at once, then at growing intervals until `seconds` have passed."""
    deadline = time.monotonic() + seconds
    pause = first
    yield
    while time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(pause * 2, longest)
        yield
