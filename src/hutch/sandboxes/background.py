"""Work that goes on behind requests."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from ..models.errors import HostFullError, HutchError
from ..telemetry.logs import log


class Background:
    """Keeps tasks alive, logs the ones that fail unexpectedly, and ends them all at shutdown."""

    def __init__(self) -> None:
        self._tasks: dict[asyncio.Task[Any], bool] = {}

    def start[R](self, work: Coroutine[Any, Any, R], *, must_finish: bool = False) -> asyncio.Task[R]:
        task = asyncio.create_task(work)
        self._tasks[task] = must_finish
        task.add_done_callback(self._done)
        return task

    async def finish[R](self, work: Coroutine[Any, Any, R]) -> R:
        """Neither a caller that gives up nor a shutdown may leave a change half made."""
        return await asyncio.shield(self.start(work, must_finish=True))

    async def close(self) -> None:
        while self._tasks:
            for task, must_finish in self._tasks.items():
                if not must_finish:
                    task.cancel()
            await asyncio.wait(self._tasks)

    def _done(self, task: asyncio.Task[Any]) -> None:
        del self._tasks[task]
        error = None if task.cancelled() else task.exception()
        refusal = isinstance(error, HostFullError) or (isinstance(error, HutchError) and error.status < 500)
        if error and not refusal:
            log.error("background work failed", error=str(error), exc_info=not isinstance(error, HutchError) and error)
