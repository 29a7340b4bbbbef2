"""Gets an attempt's patch and artifacts out of its sandbox."""

import asyncio
import contextlib
import errno
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field

from ..models.errors import FileError, HutchError, TooLargeError
from ..models.fields import MAX_OFFSET, GuestPath, Mode
from ..models.tasks import ABSOLUTE, PATCH, TASK_DIRECTORY
from ..models.units import format_duration, format_size
from ..sandboxes import files
from .artifacts import Pack, Packer, Stored, packs_of
from .failure import Failure, Passing
from .provisioning import workspace_arguments
from .retries import retrying
from .workbench import Workbench

MAX_FILES = 100_000
# git needs several times a file's size in memory, and `git apply` has a limit.
LARGEST_IN_PATCH, _LARGEST_PATCH = 100 << 20, 1023 << 20
_INLINE = 1 << 16


def _plain(path: str) -> str:
    if {"", ".", ".."} & set(path.removeprefix("/").split("/")):
        raise ValueError
    return path


_Path = Annotated[GuestPath, AfterValidator(_plain)]


class _Made(BaseModel):
    oversized: Annotated[list[_Path], Field(max_length=1000)]


class _Listing(BaseModel):
    files: Annotated[list[tuple[_Path, Annotated[int, Field(ge=0, le=MAX_OFFSET)], Mode]], Field(max_length=MAX_FILES)]
    more: bool
    unmatched: Annotated[list[int], Field(max_length=100)]


class Collector:
    """It raises a Failure of kind `collection` when it has tried enough. What it has by then is kept."""

    def __init__(self, bench: Workbench) -> None:
        self._bench, self._task, self._timeouts = bench, bench.task, bench.task.settings.timeouts
        self._patch, self._files = packs_of(bench.task.directory, bench.attempt)

    async def patch(self, changed: bool = True) -> int:
        """Its size. Without `changed` it is empty."""
        return await self._trying("The patch", lambda step: self._get_patch(step, changed))

    async def artifacts(self) -> None:
        task = self._task
        if task.manifest.lifecycle.artifact_patterns or task.journal.oversized.get(self._bench.attempt):
            await self._trying("The artifacts", self._get_artifacts)

    async def _trying[R](self, what: str, work: Callable[[str], Awaitable[R]]) -> R:
        async def once(number: int) -> R:
            try:
                return await work(f"{self._task.journal.round}-{number}")
            except (HutchError, OSError) as error:
                slow = f"nothing came for {format_duration(self._timeouts.collect)}"
                why = f"{what} could not be collected: {slow if isinstance(error, TimeoutError) else error}"
                full = isinstance(error, OSError) and error.errno == errno.ENOSPC
                raise (Failure if full else Passing)("collection", why) from None

        policy = self._task.settings.retries.artifacts
        return await retrying(self._task, "artifact_collect", policy, once, self._bench.attempt)

    async def _get_patch(self, step: str, changed: bool) -> int:
        bench, task = self._bench, self._task
        if changed and not task.journal.has_baseline:  # Then the workspace was empty.
            page = await bench.reach(lambda: files.list_directory(bench.sandbox, str(task.info.workspace), ""))
            changed = bool(page.entries)
        if changed:
            async with self._extra_disk():
                arguments = workspace_arguments(task, "patch") | {"largest": LARGEST_IN_PATCH}
                made = await bench.script(f"patch-{step}", "workspace", _Made, self._timeouts.completing, **arguments)
            if made.oversized:
                task.journal.oversized[bench.attempt] = made.oversized
                said = f"Over {format_size(LARGEST_IN_PATCH)}, so artifacts, if they still exist, and not in the patch"
                bench.note("warning", f"{said}: {', '.join(made.oversized):.1000}", once=True)
        async with self._packing(self._patch) as packer:
            if changed:
                entry = await self._fetch(packer, PATCH, f"{TASK_DIRECTORY}/private/{PATCH}", 0o644)
            else:
                packer.end(entry := packer.begin(PATCH, 0o644, ""))
        if entry.size >= _LARGEST_PATCH:
            bench.note("warning", "The patch is too large for `git apply`, and has to be split.", once=True)
        return entry.size

    async def _get_artifacts(self, step: str) -> None:
        bench, task, limit = self._bench, self._task, self._task.settings.max_artifacts
        patterns, workspace = task.manifest.lifecycle.artifact_patterns, str(task.info.workspace)
        arguments = {"patterns": patterns, "named": task.journal.oversized.get(bench.attempt, []), "most": MAX_FILES}
        verified = await bench.process("verify") if task.manifest.verify else None
        placed = list(task.manifest.verify.files) if task.manifest.verify and verified else []
        arguments |= {"placed": placed, "placed_by": verified.started_at.timestamp() if verified else 0}
        listing = await bench.script(
            f"list-{step}", "matching", _Listing, self._timeouts.collect, workspace=workspace, **arguments
        )
        for pattern in (each for number, each in enumerate(patterns) if number in listing.unmatched):
            bench.note("warning", f"No file matches {pattern}", once=True)
        if listing.more:
            bench.note("warning", f"Only the first {MAX_FILES} files that match are collected.", once=True)
        async with self._packing(self._files) as packer:
            room = limit
            for name, size, mode in sorted(listing.files, key=lambda file: file[1]):  # So that most of them fit.
                path = posixpath.join(workspace, name)
                name = path if name.split("/")[0] in (PATCH, ABSOLUTE) else name
                if not ((entry := packer.entries.get(name)) and entry.sha256 and not entry.error):
                    try:
                        if size > room:
                            raise TooLargeError(f"Its {format_size(size)} are over the limit of {format_size(limit)}.")
                        entry = await self._fetch(packer, name, path, mode & 0o777, room)
                    except (FileError, TooLargeError) as error:  # That is no reason to miss the others.
                        if not (entry := packer.entries.get(name)) or not entry.error:
                            packer.end(entry := packer.begin(name, mode & 0o777, ""), str(error))
                        bench.note("warning", f"{name:.300} is not collected in full: {error}", once=True)
                room -= entry.size

    async def _fetch(self, packer: Packer, name: str, path: str, mode: int, room: int = MAX_OFFSET) -> Stored:
        bench, entry = self._bench, await _finishing(packer.resume, name) if name in packer.entries else None

        async def transfer() -> Stored:
            nonlocal entry
            async with asyncio.timeout(self._timeouts.collect) as quiet:
                version, pieces = await files.read(bench.sandbox, path, entry.size if entry else 0, None)
                if entry and entry.version != version:
                    await pieces.aclose()
                    entry, (version, pieces) = None, await files.read(bench.sandbox, path, 0, None)
                async with contextlib.aclosing(pieces):
                    entry = entry or packer.begin(name, mode, version)
                    async for data in pieces:
                        if entry.size + len(data) > room:
                            raise TooLargeError("It grew past the limit while it was being read.")
                        if self._task.sandboxes.capacity.disk_spare() < len(data):
                            raise OSError(errno.ENOSPC, "The host's disk is full")
                        packer.add(entry, data) if len(data) < _INLINE else await _finishing(packer.add, entry, data)
                        quiet.reschedule(asyncio.get_running_loop().time() + self._timeouts.collect)
            return entry

        try:
            whole = await bench.reach(transfer)
        except Exception as error:
            if entry:
                with contextlib.suppress(OSError):
                    packer.end(entry, str(error) or "It stopped coming.")
            raise
        packer.end(whole)
        return whole

    @contextlib.asynccontextmanager
    async def _packing(self, pack: Pack) -> AsyncIterator[Packer]:
        packer = await _finishing(Packer, pack)
        try:
            yield packer
        finally:
            await _finishing(packer.close)

    @contextlib.asynccontextmanager
    async def _extra_disk(self) -> AsyncIterator[None]:
        """The agent may have left none."""
        machine, capacity = self._bench.sandbox.machine, self._task.sandboxes.capacity
        if capacity.disk_spare() <= 0:
            raise OSError(errno.ENOSPC, "The host's disk is full")
        if machine:
            with contextlib.suppress(OSError):  # It has just died.
                machine.allotment.limit_disk(3 * machine.allotment.limits.disk)
            await machine.allotment.settled()
        try:
            yield
        finally:
            if machine:
                machine.allotment.freeze_disk(capacity.disk_spare() < 0)


async def _finishing[R](work: Callable[..., R], *arguments: Any) -> R:
    """In a thread, which is waited for even by a caller that is cancelled: it has the pack's files."""
    running = asyncio.ensure_future(asyncio.to_thread(work, *arguments))
    try:
        return await asyncio.shield(running)
    finally:
        await asyncio.wait([running])
