"""Template builds: an image from the steps, and a snapshot of it once its start command is ready.

Only a build's result is stored. One that is under way ends with the daemon.
"""

import contextlib
import re
import secrets
import uuid
from collections import defaultdict
from collections.abc import AsyncIterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Literal

from pydantic import Field

from ...models import code
from ...models.errors import AuthError, ConflictError, HutchError, NotFoundError
from ...models.references import image_name, split_registry
from ...models.requests import BuildImage, CreateSandbox, TakeSnapshot
from ...operations.tokens import Caller
from ...sandboxes.service import Sandboxes
from ...sandboxes.sudo import allow_sudo
from . import catalog
from .errors import Unsupported
from .readiness import READY_SECONDS, until_ready
from .recipes import READY, START, Recipe, Step
from .routing import Message, native

_LINES_IN_AN_ERROR = 5
_MOST_KEPT, _MOST_UPLOADS, _MOST_LINES, _LONGEST_LINE = 100, 10_000, 4000, 300


class NewBuild(Message):
    name: str
    tags: list[str] = []
    cpu_count: float | None = None
    memory: int | None = Field(None, alias="memoryMB")


class _Login(Message):
    type: str
    username: str = ""
    password: str = ""


class Plan(Message):
    from_image: str | None = None
    from_template: str | None = None
    from_image_registry: _Login | None = None
    force: bool | None = None
    steps: Annotated[list[Step], Field(max_length=300)] = []
    start_cmd: str | None = None
    ready_cmd: str | None = None


@dataclass
class Build:
    """`trial` is the sandbox that its image is started as, and `saving` the snapshot that is taken of that."""

    project: str
    trial: CreateSandbox
    saving: TakeSnapshot
    status: Literal["waiting", "building", "ready", "error"] = "waiting"
    reason: dict[str, str] | None = None
    log: list[dict[str, object]] = field(default_factory=list)

    async def report(self, text: str) -> None:
        for line in filter(str.strip, text.splitlines()):
            if len(self.log) <= _MOST_LINES:
                message = line[:_LONGEST_LINE] if len(self.log) < _MOST_LINES else "The rest of the log is left out."
                self.log.append({"timestamp": datetime.now(UTC), "level": "info", "message": message})


class TemplateBuilds:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._sandboxes = sandboxes
        self._builds = defaultdict[str, dict[str, Build]](dict)
        # By project, for the ticket in each upload's URL, its caller and its files' hash. For a hash, its uploads.
        self._expected = defaultdict[str, dict[str, tuple[Caller, str]]](dict)
        self._uploaded = defaultdict[tuple[str, str], list[str]](list)

    def open(self, project: str, name: str, tags: list[str], asked: NewBuild) -> str:
        id, memory = uuid.uuid4(), None if asked.memory is None else asked.memory << 20
        image, lifetime = f"{catalog.BUILT}{name}:{id.hex[:12]}", 2 * READY_SECONDS
        trial = native(CreateSandbox, image=image, cpus=asked.cpu_count, memory=memory, ttl=lifetime)
        _keep(
            self._builds[project],
            _MOST_KEPT,
            str(id),
            Build(project, trial, native(TakeSnapshot, tags=catalog.labels(name, tags))),
        )
        return str(id)

    def find(self, project: str, id: str) -> Build:
        if not (build := self._builds[project].get(id)):
            raise NotFoundError(f"There is no build {id!r:.80}. It may have ended when the daemon restarted.")
        return build

    def expect_upload(self, caller: Caller, files: str) -> str:
        _keep(self._expected[caller.project], _MOST_UPLOADS, ticket := secrets.token_hex(32), (caller, files))
        return ticket

    def uploader(self, ticket: str) -> Caller:
        for expected in self._expected.values():
            if ticket in expected:
                return expected[ticket][0]
        raise AuthError("This upload's URL has been used, or has expired.")

    async def receive(self, ticket: str, content: AsyncIterable[bytes]) -> None:
        id = await self._sandboxes.builds.uploads.receive(project := self.uploader(ticket).project, content)
        if expected := self._expected[project].pop(ticket, None):
            self._uploaded[project, expected[1]].append(id)

    def start(self, build: Build, plan: Plan) -> None:
        if build.status != "waiting":
            return
        parent, user = self._parent(build.project, plan)
        recipe = Recipe(parent, user)
        for number, step in enumerate(plan.steps, 1):
            recipe.add(number, step)
        recipe.finish(plan.start_cmd, plan.ready_cmd)
        if (login := plan.from_image_registry) and login.type != "registry":
            raise Unsupported(f"logins of the type {login.type!r:.20}; give a user name and a password")
        request = native(
            BuildImage,
            name=build.trial.image,
            dockerfile=recipe.dockerfile,
            args=recipe.args,
            cache=not any([plan.force, *(step.force for step in plan.steps)]),
            pull=bool(plan.force),
            credentials={split_registry(parent)[0]: login.model_dump(include={"username", "password"})}
            if login
            else {},
        )
        uploads = [self._take(build.project, step.files_hash) for step in plan.steps if step.type == "COPY"]
        build.status = "building"
        self._sandboxes.background.start(self._run(build, parent, request, uploads, recipe.steps))

    def _parent(self, project: str, plan: Plan) -> tuple[str, str | None]:
        """Its image, and its user if that has been set up already."""
        if not plan.from_template:
            return image_name(plan.from_image or ""), None
        template = catalog.find(self._sandboxes, project, plan.from_template)
        if template.snapshot and not catalog.was_built(self._sandboxes.snapshots[template.snapshot]):
            raise Unsupported("building on a snapshot; make an image of it with `hutch snapshot save`")
        return template.image, template.user if template.snapshot else None

    def _take(self, project: str, files: str | None) -> str:
        if not (waiting := self._uploaded.pop((project, files or ""), [])):
            raise ConflictError("The files of a COPY step have not been uploaded.")
        if len(waiting) > 1:
            self._uploaded[project, files or ""] = waiting[:-1]
        return waiting[-1]

    async def _run(self, build: Build, parent: str, request: BuildImage, uploads: list[str], steps: list[str]) -> None:
        sandboxes, step = self._sandboxes, "base"
        try:
            if parent == code.IMAGE:
                await sandboxes.interpreters.warm_start(build.project, CreateSandbox(image=parent))
            image = await sandboxes.builds.build(build.project, request, build.report, uploads, catalog.USER)
            step = "finalize"
            await self._try_out(build, image.env.get(START), image.env.get(READY))
            build.status = "ready"
        except (HutchError, OSError) as error:
            line = re.match(r"Dockerfile, line (\d+): ", message := str(error))
            last = [str(each["message"]) for each in build.log[-_LINES_IN_AN_ERROR:]]
            build.reason = {
                "message": "\n".join([message[line.end() if line else 0 :], *last]),
                "step": steps[int(line[1]) - 1] if line else step,
            }
            with contextlib.suppress(HutchError):
                await sandboxes.images.remove(build.project, request.name)
        finally:
            build.status = "error" if build.status == "building" else build.status

    async def _try_out(self, build: Build, start: str | None, ready: str | None) -> None:
        sandboxes = self._sandboxes
        sandbox, _ = await sandboxes.create(build.project, build.trial)
        try:
            await allow_sudo(sandbox.channel, catalog.USER)
            await until_ready(sandbox, start, ready, build.report)
            build.saving.tags |= catalog.built(running=bool(start or ready))
            await catalog.save(sandboxes, sandbox, build.saving, None)
        finally:
            await sandboxes.lifecycle.destroy(sandbox, "its template's build has ended")


def _keep[V](table: dict[str, V], most: int, key: str, value: V) -> None:
    if len(table) >= most:
        del table[next(iter(table))]
    table[key] = value
