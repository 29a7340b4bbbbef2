"""Short-lived sandboxes for what the host must not do itself: run git on a stranger's URL, or call a webhook."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from ..models.errors import HutchError
from ..models.requests import CreateSandbox
from ..models.tasks import FailureKind
from .failure import Failure, Lost, Passing, tells_of_a_full_disk
from .fleet import Fleet
from .task import WHOLE_TASK, Task
from .workbench import Workbench


@contextlib.asynccontextmanager
async def chore(task: Task, kind: FailureKind, role: str, request: CreateSandbox) -> AsyncIterator[Workbench]:
    """Each try has a new one, so nothing is left of the last. It is as well isolated as the task asked to be."""
    request.runtime = task.manifest.sandbox.runtime
    fleet = Fleet(task)
    await fleet.destroy(fleet.find(role))
    try:
        yield Workbench(task, await fleet.create(role, request), WHOLE_TASK)
    except Lost as loss:
        raise Passing(kind, f"The sandbox for the {role} was lost: {loss}.") from None
    except (HutchError, OSError) as error:
        full = tells_of_a_full_disk(error)
        raise (Failure if full else Passing)("disk_full" if full else kind, f"The {role} failed: {error}") from None
    finally:
        current = asyncio.current_task()
        if not (current and current.cancelling()):  # Then the task's end, or the next try, clears it away.
            await fleet.destroy(fleet.find(role))
