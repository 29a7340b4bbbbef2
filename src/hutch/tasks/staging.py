"""Gets a task's source onto the host, as a stream that the host never opens, and pushes its result."""

import asyncio
import contextlib
import errno
import os
from pathlib import Path

from ..host.durable import flush
from ..models.tasks import PATCH
from ..sandboxes import files
from .artifacts import packs_of
from .failure import Failure, Passing
from .git import SOURCE, git_sandbox, run_git
from .retries import retrying
from .task import Task
from .workbench import Workbench


async def clone(task: Task) -> None:
    repository = task.manifest.repository
    assert repository

    async def once(_: int) -> None:
        async with git_sandbox(task, "staging", "clone") as bench:
            env = {"BRANCH": repository.branch or "", "COMMIT": repository.commit or ""}
            task.info.commit = await run_git(bench, "staging", "clone", env)
            await task.save()
            await bench.reach(lambda: _keep_source(bench))

    if not task.source.exists():
        await retrying(task, "git_clone", task.settings.retries.git, once)


def inherit(task: Task, parent: Task) -> None:
    """The parent's source, and its patch after those that it inherited itself. It blocks."""
    if parent.info.pruned_at:
        raise Failure("staging", f"Task {parent.info.id} is past its retention, and only its patch is left.")
    earlier = [f"inherited-{number}" for number in range(len(parent.journal.inherited))]
    own = packs_of(parent.directory, parent.info.attempt or 1)[0]
    share(parent.directory, task.directory, [task.source.name, *earlier])
    own.export(PATCH, task.directory / f"inherited-{len(earlier)}")
    flush(task.directory)
    task.journal.inherited, task.info.commit = [*parent.journal.inherited, parent.change], parent.info.commit


def share(source: Path, destination: Path, names: list[str]) -> None:
    """Those that are there. They are never changed, so a link will do."""
    for name in names:
        with contextlib.suppress(FileNotFoundError, FileExistsError):
            os.link(source / name, destination / name)


async def push(task: Task, attempt: int) -> str | None:
    """The commit is the same each time, so pushing again after a crash changes nothing."""
    repository, changes = task.manifest.repository, [*task.journal.inherited, task.change]
    assert repository and repository.push_branch
    own = task.directory / f"inherited-{len(changes) - 1}"

    async def once(_: int) -> str | None:
        async with git_sandbox(task, "push", "push") as bench:
            await asyncio.to_thread(packs_of(task.directory, attempt)[0].export, PATCH, own)
            await bench.unpack(SOURCE, task.source)
            for number, change in enumerate(changes):
                await bench.write(f"/changes/{number}.patch", task.directory / f"inherited-{number}")
                await bench.write(f"/changes/{number}.message", change.message.encode(errors="replace"))
                await bench.write(f"/changes/{number}.time", b"%d" % change.time)
            env = {"COUNT": str(len(changes)), "BRANCH": str(repository.push_branch)}
            return await run_git(bench, "push", "push", env)

    async def despite_a_full_disk(number: int) -> str | None:
        """The agent's work is done, and an earlier try may even have landed. The next waits for room."""
        try:
            return await once(number)
        except Failure as failure:
            raise Passing("push", failure) if failure.kind == "disk_full" else failure from None

    return await retrying(task, "git_push", task.settings.retries.git, despite_a_full_disk)


async def _keep_source(bench: Workbench) -> None:
    task, draft = bench.task, bench.task.source.with_suffix(".new")
    try:
        with draft.open("wb") as file:
            async with contextlib.aclosing(files.pack(bench.sandbox, SOURCE)) as pieces:
                async for data in pieces:
                    if task.sandboxes.capacity.disk_spare() < len(data):
                        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                    await asyncio.to_thread(file.write, data)
        await asyncio.to_thread(flush, draft)
        draft.rename(task.source)
        await asyncio.to_thread(flush, task.directory)
    finally:
        draft.unlink(missing_ok=True)
