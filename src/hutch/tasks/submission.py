"""Checks a task against what the daemon has, and makes it durable."""

import asyncio
import contextlib
import hashlib
import json
import secrets
import shutil
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..guest.tree import DIRECTORY, FILE
from ..host.durable import flush
from ..host.rates import RateLimit
from ..images import base
from ..models.access import READ_ONLY, check_apart
from ..models.errors import (
    ConflictError,
    HostError,
    HostFullError,
    HutchError,
    InvalidError,
    QuotaInUseError,
    disk_full,
)
from ..models.manifest import Manifest, Repository, RetryTask, Uploaded
from ..models.tasks import Stage, TaskInfo
from ..sandboxes.origin import check_fit
from ..store import tasks as stored
from ..telemetry import metrics
from ..telemetry.logs import log
from ..telemetry.traces import id_of
from .agents.adapters import adapter_for
from .facilities import Facilities
from .fleet import Fleet
from .reading import Mistake, line_of, read_manifest
from .registry import Registry
from .scheduler import Scheduler, needs_of
from .staging import share
from .task import Journal, Task, columns_of, now

# Fills in a new task's directory, info and journal.
Furnish = Callable[[Path, TaskInfo, Journal], None]
_PROMPTLY_SECONDS = 5


class Submissions:
    def __init__(self, facilities: Facilities, registry: Registry, scheduler: Scheduler) -> None:
        self._facilities, self._registry, self._scheduler = facilities, registry, scheduler
        self._sandboxes, self._settings = facilities.sandboxes, facilities.settings
        self._rate = RateLimit(self._settings.submissions_per_second, "tasks")
        self._turns: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = weakref.WeakValueDictionary()
        self._arriving = Counter[str]()
        self._sandboxes.projects.meters["tasks"] = lambda project: (
            self._arriving[project] + sum(task.info.project == project and not task.info.ended for task in registry)
        )

    async def check(self, project: str, text: bytes) -> Manifest:
        """All that can be told before its files are uploaded."""
        manifest = await _read(text)
        if not (manifest.metadata.id and await self._registry.get(project, manifest.metadata.id)):
            with _naming_the_line(text):
                await self._check(project, manifest)
        return manifest

    async def submit(self, project: str, text: bytes, key: str | None) -> tuple[Task, bool]:
        """The task, and whether it is new. Without an id in the manifest, a `key` stands for one."""
        self._rate.spend(project)
        began, backlog = time.monotonic(), self._facilities.backlog
        try:
            submitted = await self._submit(project, text, key)
        except HutchError as error:
            if error.status >= 500 and not self._sandboxes.pressure.drained:
                backlog.judge("submission", False)
            raise
        metrics.SUBMISSION.observe(seconds := time.monotonic() - began)
        backlog.judge("submission", seconds < _PROMPTLY_SECONDS)
        return submitted

    async def _submit(self, project: str, text: bytes, key: str | None) -> tuple[Task, bool]:
        manifest = await _read(text)
        id = manifest.metadata.id or (_digest(project, key)[:16] if key else secrets.token_hex(8))

        def take_uploads(directory: Path, *_: object) -> None:
            for name, upload in uploads.items():
                with self._sandboxes.builds.uploads.take(project, upload, directory / name).open("rb") as file:
                    if file.read(1) not in (bytes([FILE]), bytes([DIRECTORY])):
                        raise InvalidError(f"Upload {upload} is not a tree stream, which the CLI and the SDK send.")

        with _naming_the_line(text):
            uploads = _uploads(manifest)
            return await self._add(project, id, manifest, _fingerprint(manifest), take_uploads)

    async def retry(self, old: Task, request: RetryTask) -> tuple[Task, bool]:
        self._rate.spend(project := old.info.project)
        if not old.info.ended:
            raise ConflictError(f"Task {old.info.id} is still {old.info.state}. Cancel it first.")
        given, repository, verify = old.manifest.as_given(), old.manifest.repository, old.manifest.verify
        if old.info.pruned_at and _uploads(old.manifest):
            raise ConflictError(f"Task {old.info.id} is past its retention, and its uploads are gone. Submit it again.")
        checkpoints = Fleet(old).checkpoints(old.info.attempt or 1)[:1] if request.from_checkpoint else []
        if request.from_checkpoint and not checkpoints:
            raise ConflictError(f"Task {old.info.id} has no checkpoint. Retry it from the beginning.")
        given["depends_on"] = [await self._latest(project, id) for id in old.manifest.depends_on]
        if repository and repository.from_task:
            given["repository"]["from_task"] = await self._latest(project, repository.from_task)
        if old.info.state == "failed_preserved":  # Its sandbox still has the name.
            given.get("sandbox", {}).pop("name", None)
        manifest = Manifest.model_validate(given | ({"attempts": 1} if checkpoints else {}))

        def carry_over(directory: Path, info: TaskInfo, journal: Journal) -> None:
            names = [old.source.name, *(f"verify-{number}" for number in range(len(verify.files) if verify else 0))]
            share(old.directory, directory, names[bool(repository and repository.from_task) :])
            info.retry_of, info.commit = old.info.id, old.info.commit
            if checkpoints:
                info.user, info.workspace, journal.checkpoint = (
                    old.info.user,
                    old.info.workspace,
                    checkpoints[0].info.id,
                )
                for name in ("prefix", "image", "home", "has_baseline"):
                    setattr(journal, name, getattr(old.journal, name))

        mark = _digest(old.uid, request.from_checkpoint)
        task, new = await self._add(project, request.id or secrets.token_hex(8), manifest, mark, carry_over)
        await old.try_to_save(retried_as=task.info.id)
        return task, new

    async def _latest(self, project: str, id: str) -> str:
        """A task that did not complete, but has been retried since, is stood in for by that."""
        task = await self._registry.get(project, id)
        while task and task.info.state != "completed" and task.info.retried_as:
            if not (later := await self._registry.get(project, task.info.retried_as)):
                break
            if later.info.created_at <= task.info.created_at:
                break
            task = later
        return task.info.id if task else id

    async def _add(self, project: str, id: str, manifest: Manifest, mark: str, furnish: Furnish) -> tuple[Task, bool]:
        async def add() -> tuple[Task, bool]:
            async with self._turns.setdefault((project, id), asyncio.Lock()):
                if existing := await self._registry.get(project, id):
                    if existing.fingerprint != mark:
                        raise ConflictError(f"Task {id} already exists, with another manifest.")
                    return existing, False
                await self._check(project, manifest)
                with self._admitted(project, manifest):
                    return await self._store(project, id, manifest, mark, furnish), True

        return await self._facilities.background.finish(add())

    @contextlib.contextmanager
    def _admitted(self, project: str, manifest: Manifest) -> Iterator[None]:
        if len(self._scheduler.queued()) + self._arriving.total() >= self._settings.queue:
            raise HostFullError(f"The queue is at its limit of {self._settings.queue} tasks. Try again later.")
        if self._sandboxes.capacity.disk_spare() <= 0:
            raise disk_full()
        self._sandboxes.pressure.check(manifest.sandbox.disk or self._sandboxes.config.limits.disk)
        # Attempts that fail and are preserved keep their places, so the last may need as many as there are attempts.
        at_once = manifest.attempts if manifest.lifecycle.failure_action == "preserve" else 1
        wanted = needs_of(manifest, self._sandboxes.config.limits)
        with contextlib.suppress(QuotaInUseError):  # It can wait for that.
            self._sandboxes.projects.check(project, {what: at_once * each for what, each in wanted.items()})
        self._sandboxes.projects.check(project, {"tasks": 1})
        self._arriving[project] += 1
        try:
            yield
        finally:
            self._arriving[project] -= 1

    async def _store(self, project: str, id: str, manifest: Manifest, mark: str, furnish: Furnish) -> Task:
        facilities, uid, about = self._facilities, secrets.token_hex(12), manifest.metadata
        info = TaskInfo(id, about.name, project, facilities.node, "pending", manifest.agent.kind, about.labels, now())
        info.stages, info.trace = [Stage("pending", info.created_at)], id_of(uid, size=16)
        journal, directory = Journal(prefix=uid, needs=list(_needs(manifest))), facilities.directory / uid
        try:
            try:
                directory.mkdir(0o700)
                furnish(directory, info, journal)
                if kept := list(directory.iterdir()):
                    await asyncio.to_thread(lambda: list(map(flush, [*kept, directory, directory.parent])))
            except OSError as error:
                raise HostError(f"The task's files cannot be stored: {error}") from None
            sealed = facilities.keyring.seal(json.dumps(manifest.as_given()), uid)
            identity = uid, id, project, facilities.node, about.name, about.labels, sealed, mark
            record = stored.TaskRecord(*identity, **columns_of(info, journal, facilities))
            await facilities.database.run(stored.insert, record)
        except BaseException:
            shutil.rmtree(directory, ignore_errors=True)
            raise
        facilities.changed.set()
        metrics.SUBMITTED.inc()
        log.info("task submitted", task=id, trace=info.trace, project=project)
        return self._registry.task_of(record)

    async def _check(self, project: str, manifest: Manifest) -> None:
        sandboxes, asked, repository = self._sandboxes, manifest.sandbox, manifest.repository
        with _blaming("sandbox.runtime"):
            if asked.runtime:
                await sandboxes.workshop.runtimes.ready(asked.runtime)
        with _blaming("sandbox.snapshot" if asked.snapshot else "sandbox.image"):
            if asked.snapshot and manifest.agent.kind != "command":
                raise InvalidError("an agent's CLI can be added only to an image. Make one with `hutch snapshot save`")
            if asked.snapshot:
                origin = sandboxes.origins.of_snapshot(sandboxes.snapshots.find(project, asked.snapshot))
                check_fit(origin, asked.runtime, asked.memory, asked.disk, asked.cpus)
            else:
                sandboxes.images.find(project, asked.image or base.NAME)
        names = adapter_for(manifest.agent).secrets(sandboxes.secrets, project, asked)
        with _blaming("sandbox.secrets"):
            sandboxes.lifecycle.access.check_secrets(project, names, asked.env)
        with _blaming("repository.secret"):
            sandboxes.secrets.check_usable(project, [repository.secret] if repository and repository.secret else [])
        with _blaming("sandbox.volumes"):
            check_apart([*asked.volumes, *asked.mounts])
            for volume in asked.volumes.values():
                sandboxes.volumes.find(project, volume.removesuffix(READ_ONLY))
                if manifest.attempts > 1 and not volume.endswith(READ_ONLY):
                    raise InvalidError(f"a volume has one writer, so several attempts can share only {volume}:ro")
        for id, place in _needs(manifest).items():
            if not await self._registry.get(project, id):
                raise Mistake(
                    place, f"There is no task with the id {id!r}. Give the whole id of one that has been submitted."
                )
        if repository and repository.push_branch:
            await self._check_cloned(project, repository)

    async def _check_cloned(self, project: str, repository: Repository) -> None:
        """An upload may have work that its owner has not published."""
        first: Repository | None = repository
        seen = set()
        while first and first.from_task and first.from_task not in seen:
            seen.add(first.from_task)
            parent = await self._registry.get(project, first.from_task)
            first = parent.manifest.repository if parent else None
        if not (first and first.remote and not first.from_task):
            raise Mistake("repository.push_branch", "only a chain of tasks that began with a clone can be pushed")


async def _read(text: bytes) -> Manifest:
    return read_manifest(text) if len(text) < 4096 else await asyncio.to_thread(read_manifest, text)


def _needs(manifest: Manifest) -> dict[str, str]:
    """The tasks that it has to wait for, and where it says so."""
    parent = manifest.repository and manifest.repository.from_task
    return dict.fromkeys(manifest.depends_on, "depends_on") | ({parent: "repository.from_task"} if parent else {})


def _uploads(manifest: Manifest) -> dict[str, str]:
    """By the name that each has in the task's directory."""
    repository, files = manifest.repository, manifest.verify.files if manifest.verify else {}
    advice = "the daemon reads no local path. `hutch task` and the SDK upload it"
    found = {}
    for number, content in enumerate(files.values() if isinstance(files, dict) else [Uploaded(local=p) for p in files]):
        if isinstance(content, Uploaded):
            if not content.upload:
                raise Mistake("verify.files", advice)
            found[f"verify-{number}"] = content.upload
    if repository and repository.url and not repository.remote:
        if not repository.upload:
            raise Mistake("repository.url", advice)
        found["source"] = repository.upload
    return found


def _fingerprint(manifest: Manifest) -> str:
    """What is only a default is left out, so that a release which adds a field changes none."""

    def without_uploads(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: without_uploads(each) for key, each in value.items() if key != "upload"}

    fields = manifest.model_dump(exclude_defaults=True)
    return _digest(fields | {name: without_uploads(fields.get(name)) for name in ("repository", "verify")})


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@contextlib.contextmanager
def _blaming(place: str) -> Iterator[None]:
    try:
        yield
    except HutchError as error:
        raise Mistake(place, error) from None


@contextlib.contextmanager
def _naming_the_line(text: bytes) -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        raise InvalidError(f"{line_of(text, mistake.place)}{mistake}") from None
