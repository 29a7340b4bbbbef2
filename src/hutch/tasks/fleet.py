"""A task's sandboxes and checkpoints. Each says in its own record whose it is, so a crash cannot hide one."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Collection

from ..models.errors import DamagedError, HostFullError, HutchError, QuotaInUseError, UnavailableError
from ..models.records import SnapshotInfo
from ..models.requests import CreateSandbox
from ..models.units import format_duration
from ..sandboxes.admission import UNCOUNTED, UNDER_WAY
from ..sandboxes.sandbox import Sandbox
from ..sandboxes.snapshots.snapshot import Snapshot
from .failure import Failure, Passing
from .retries import retrying
from .task import WHOLE_TASK, Task

_ROOM_SECONDS = 1.0


class Fleet:
    """A role is an attempt's number, or the name of a chore."""

    def __init__(self, task: Task) -> None:
        self._task, self._sandboxes = task, task.sandboxes
        # It starts an idempotency key, which no header can give with a line break in it.
        self._prefix = f"task\n{task.uid}\n"

    def all(self) -> list[Sandbox]:
        return self._keyed(self._prefix)

    def find(self, role: int | str) -> Sandbox | None:
        return next(iter(self._keyed(f"{self._prefix}{role}\n")), None)

    async def create(self, role: int | str, request: CreateSandbox) -> Sandbox:
        """It waits for room for as long as the caller does. A damaged snapshot is left to the caller too."""
        task, limit = self._task, self._task.settings.timeouts.provision
        request.tags = request.tags | {"task": task.info.id, "task-role": str(role)}
        # A chore must not wait for the place that its own task's sandbox has.
        marks = {UNDER_WAY: True} | ({} if isinstance(role, int) else {UNCOUNTED: True})

        async def create(_: int) -> Sandbox:
            while True:
                key = f"{self._prefix}{role}\n{secrets.token_hex(8)}"
                try:
                    async with asyncio.timeout(limit):
                        return (await self._sandboxes.lifecycle.create(task.info.project, request, key, marks))[0]
                except DamagedError:
                    raise
                except HutchError as error:
                    closing = self._sandboxes.lifecycle.closing
                    if not isinstance(error, HostFullError | QuotaInUseError) and not closing:
                        raise (Failure if error.status < 500 else Passing)("provisioning", error) from None
                    if isinstance(error, QuotaInUseError) and task.info.state == "provisioning":
                        task.journal.stage_began = time.time()  # This wait has only the task's own limit.
                    with task.waiting(str(error)):
                        await asyncio.sleep(_ROOM_SECONDS)
                except OSError as error:
                    await self.destroy(self.find(role), "it did not start")
                    slow = f"Its sandbox did not start within {format_duration(limit)}."
                    raise Passing("provisioning", slow if isinstance(error, TimeoutError) else error) from None

        return await retrying(task, "sandbox_provision", task.settings.retries.provision, create)

    async def destroy(self, sandbox: Sandbox | None, reason: str = "its task is done with it") -> None:
        """Its machine goes at once, but its record may have to wait for room."""
        while sandbox:
            try:
                return await self._sandboxes.lifecycle.destroy(sandbox, reason)
            except UnavailableError:
                await asyncio.sleep(_ROOM_SECONDS)
        return None

    async def keep(self, sandbox: Sandbox) -> None:
        try:
            await self._sandboxes.pauses.pause(sandbox, "request")
        except HutchError as error:
            self._task.log.note("warning", f"Sandbox {sandbox.label} is kept, but is not paused: {error}")

    async def release(self, sparing: Collection[Sandbox] = ()) -> None:
        await asyncio.gather(*(self.destroy(sandbox) for sandbox in self.all() if sandbox not in sparing))

    def checkpoints(self, attempt: int | None = None) -> list[Snapshot]:
        """Newest first. One of the whole task, from before its attempts parted, is each attempt's oldest."""
        wanted = str(attempt), str(WHOLE_TASK)
        return [
            snapshot
            for snapshot in reversed(list(self._sandboxes.snapshots))
            if snapshot.info.taken_by == "checkpoint" and snapshot.info.tags.get("task-uid") == self._task.uid
            if attempt is None or snapshot.info.tags["attempt"] in wanted
        ]

    async def checkpoint(self, sandbox: Sandbox, attempt: int, offset: int) -> tuple[SnapshotInfo, float]:
        """`offset` is how much of the agent's output is safe in the log."""
        tags = {"task": self._task.info.id, "task-uid": self._task.uid, "attempt": str(attempt), "offset": str(offset)}
        return await self._sandboxes.taking.checkpoint(sandbox, tags, gently=attempt != WHOLE_TASK)

    async def forget(self, checkpoints: list[Snapshot]) -> None:
        if checkpoints:
            with contextlib.suppress(UnavailableError):  # Then they go with the task's logs.
                await self._sandboxes.snapshots.delete(checkpoints)

    def _keyed(self, prefix: str) -> list[Sandbox]:
        return [each for each in self._sandboxes.directory if (each.record.idempotency_key or "").startswith(prefix)]
