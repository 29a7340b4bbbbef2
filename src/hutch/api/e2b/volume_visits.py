"""A sandbox through which to reach a volume's contents, since the daemon opens no guest's files."""

import asyncio
import contextlib
import weakref
from collections.abc import AsyncIterator, Iterable

from ...models.access import READ_ONLY, NetworkRules
from ...models.errors import ConflictError
from ...models.requests import CreateSandbox
from ...sandboxes import files
from ...sandboxes.admission import UNCOUNTED, UNDER_WAY
from ...sandboxes.sandbox import Sandbox
from ...sandboxes.service import Sandboxes
from ...store.volumes import VolumeRecord

_MOUNT, _MARK = "/mnt/volume", "e2b-volume"
_WAIT_SECONDS = 30


class _Visits:
    """`made` is the sandbox that the calls share while no other has the volume."""

    def __init__(self) -> None:
        self.changed = asyncio.Condition()
        self.made: Sandbox | None = None
        self.calls = 0


_by_volume: weakref.WeakValueDictionary[tuple[str, str], _Visits] = weakref.WeakValueDictionary()


def clear_leftovers(sandboxes: Sandboxes) -> None:
    """Of the calls that an earlier daemon had under way."""
    for sandbox in sandboxes.directory:
        if _MARK in sandbox.record.annotations:
            _by_volume[sandbox.info.project, sandbox.record.annotations[_MARK]] = visits = _Visits()
            visits.made, visits.calls = sandbox, 1
            sandboxes.background.start(_leave(sandboxes, visits), must_finish=True)


@contextlib.asynccontextmanager
async def unvisited(project: str, names: Iterable[str]) -> AsyncIterator[None]:
    """No sandbox has those volumes meanwhile merely for calls on their contents."""
    each = {name: _by_volume.setdefault((project, name), _Visits()) for name in sorted(names)}
    async with contextlib.AsyncExitStack() as turns:
        for name, visits in each.items():
            try:
                async with asyncio.timeout(_WAIT_SECONDS):
                    await turns.enter_async_context(visits.changed)
                    while visits.made:
                        await visits.changed.wait()
            except TimeoutError:
                raise ConflictError(f"Volume {name} is still being read or written.") from None
        yield


@contextlib.asynccontextmanager
async def visiting(sandboxes: Sandboxes, volume: VolumeRecord) -> AsyncIterator[Sandbox]:
    """For calls on files, the volume is all that the sandbox has."""
    visits = _by_volume.setdefault((volume.project, volume.name), _Visits())
    visits.calls += 1
    try:
        sandbox = await sandboxes.background.finish(_arrive(sandboxes, volume, visits))
        if not sandbox.machine:
            raise ConflictError(f"Sandbox {sandbox.label} has the volume, and is {sandbox.info.state}.")
        mounts = sandbox.info.volumes.items()
        yield files.within(sandbox, next(path for path, name in mounts if name.removesuffix(READ_ONLY) == volume.name))
    finally:
        await sandboxes.background.finish(_leave(sandboxes, visits))


async def _arrive(sandboxes: Sandboxes, volume: VolumeRecord, visits: _Visits) -> Sandbox:
    async with visits.changed:
        users = sandboxes.attachments.describe(volume)
        if id := users.writer or next(iter(users.readers), None):
            return await sandboxes.directory.find(volume.project, id)
        wanted = CreateSandbox(volumes={_MOUNT: volume.name}, network=NetworkRules.model_validate("none"))
        marks = {_MARK: volume.name, UNCOUNTED: True, UNDER_WAY: True}
        visits.made, _ = await sandboxes.create(volume.project, wanted, None, marks)
        return visits.made


async def _leave(sandboxes: Sandboxes, visits: _Visits) -> None:
    async with visits.changed:
        visits.calls -= 1
        if not visits.calls and (made := visits.made):
            visits.made = None
            visits.changed.notify_all()
            await sandboxes.lifecycle.destroy(made, "the calls on its volume have ended")
