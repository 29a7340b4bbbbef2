"""The ways of making an image that need a machine: a Dockerfile's steps, and a snapshot's files."""

import codecs
import contextlib
import os
import secrets
from collections import deque
from collections.abc import Sequence
from functools import partial
from types import NoneType

from pydantic import ValidationError

from ..guest.framing import Kind
from ..images.assembler import Report
from ..images.build import Build, Step
from ..images.catalog import Config, Images
from ..images.importing import Importer
from ..images.uploads import Uploads
from ..models.errors import BuildError, ConflictError, FileError, GuestError, HutchError, InvalidError, UnavailableError
from ..models.fields import explain
from ..models.records import ImageInfo, ProcessInfo
from ..models.requests import BuildImage, SaveImage, StartProcess
from ..models.units import format_duration, format_size
from . import processes
from .access import Access
from .admission import Admission
from .boots import Boots
from .capacity import Capacity
from .channel import at_once
from .deltas import halt, receive_delta
from .machine import Machine
from .origin import Origin
from .origins import Origins
from .snapshots.capture import Capture
from .snapshots.catalog import Catalog
from .sudo import allow_sudo
from .workshop import Workshop

# On a mount of its own, and so no part of the image.
_SCRIPT = "/dev/shm/script"
_HALT_SECONDS = 30


class Builds:
    def __init__(
        self,
        workshop: Workshop,
        images: Images,
        snapshots: Catalog,
        capture: Capture,
        origins: Origins,
        boots: Boots,
        capacity: Capacity,
        access: Access,
        admission: Admission,
    ) -> None:
        self.uploads = Uploads(workshop.parts, images.settings.max_size, capacity.disk_spare)
        network = workshop.gateway.settings
        self.importer = Importer(
            images, self.uploads, network["proxy"], network["no_proxy"], network["certificates"], admission.check_image
        )
        self._admission = admission
        self._workshop, self._images, self._snapshots, self._capture = workshop, images, snapshots, capture
        self._origins, self._boots, self._capacity, self._access = origins, boots, capacity, access

    async def build(
        self, project: str, request: BuildImage, report: Report, more: Sequence[str] = (), sudoer: str | None = None
    ) -> ImageInfo:
        """The uploads in `more` add to its context. Its steps let the `sudoer` use sudo."""
        await self._admission.check_image(project, None)
        return await self.build_under_way(project, request, report, more, sudoer)

    async def build_under_way(
        self, project: str, request: BuildImage, report: Report, more: Sequence[str] = (), sudoer: str | None = None
    ) -> ImageInfo:
        """As part of work that was let in earlier, which neither a drain nor pressure turns away."""
        async with self._workshop.parts.workspace() as scratch:
            ids = filter(None, [request.context, *more])
            context = [self.uploads.take(project, id, scratch / f"context-{id}") for id in ids]
            self._images.check_name(request.name)
            run_step = partial(self._run_step, project, request, report, sudoer)
            return await Build(self._images, self.importer, run_step, project, request, scratch, report).run(context)

    async def save(self, project: str, request: SaveImage, report: Report) -> ImageInfo:
        """The image has the snapshot's files, and the settings of its image but not its sandbox's variables."""
        await self._admission.check_image(project, None)
        self._images.check_name(request.name)
        snapshot = self._snapshots.find(project, request.snapshot)
        source, config = f"saved from snapshot {snapshot.label}", Config(**vars(snapshot.contents.recipe.settings))
        async with contextlib.AsyncExitStack() as drafts:
            if not snapshot.info.files_only:
                await report("Taking the files out of the snapshot\n")
                snapshot = await drafts.enter_async_context(self._capture.files(snapshot))
            await report("Writing the image\n")
            async with (origin := self._origins.of_snapshot(snapshot)).opened():
                return await self._images.put(project, request.name, origin.recipe.rootfs, config, source)

    async def _run_step(
        self, project: str, request: BuildImage, report: Report, sudoer: str | None, step: Step
    ) -> None:
        """In a machine of its own, which nothing but its files outlives."""
        parts, asked = self._workshop.parts, {"memory": request.memory, "disk": request.disk}
        limits = self._workshop.limits.model_copy(update={name: size for name, size in asked.items() if size})
        recipe = self._origins.recipe(str(step.rootfs.relative_to(parts.directory)), step.settings, limits)

        network = request.network.applied_to(self._access.default) if request.network else self._access.default
        network, refusals = "none" if step.offline else network, deque[str](maxlen=5)

        async def bind(machine: Machine, seconds: float) -> None:
            await machine.assign(secrets.token_hex(32), {"id": "build"}, {}, limits, self._access.for_build(), seconds)

        async with self._boots.scratch(project, Origin(request.name, recipe, ""), bind) as machine:
            machine.memory.on_defeat = machine.kill
            machine.memory.start()
            try:
                if sudoer:
                    await allow_sudo(machine.channel, sudoer)
                with self._access.granted(machine, project, network, refusals.append):
                    info = await self._run_command(machine, step, report)
                    await self._access.confirm()
                if not info.exit_code:
                    await halt(machine, _HALT_SECONDS)
                    await receive_delta(machine, parts, self._capacity, step.delta)
                    return
            except (ConflictError, FileError, GuestError, InvalidError) as error:
                raise BuildError(str(error)) from None
            except HutchError as error:
                if type(error) is UnavailableError or not machine.alive:
                    raise BuildError(f"the step's sandbox stopped answering, perhaps out of memory. {error}") from None
                raise
        if info.timed_out:
            raise BuildError(f"the command took over {format_duration(self._images.settings.step_timeout)}.")
        memory = f", after reaching the memory limit of {format_size(limits.memory)}" if info.oom_killed else ""
        refused = "".join(f"\nRefused: {each}" for each in refusals)
        raise BuildError(f"the command ended with exit code {info.exit_code}{memory}.{refused}")

    async def _run_command(self, machine: Machine, step: Step, report: Report) -> ProcessInfo:
        if step.script:
            script = at_once(os.fsencode(step.script))
            await machine.channel.call("write", {"path": _SCRIPT, "mode": 0o755, "user": None}, NoneType, body=script)
        try:
            start = StartProcess(command=step.command or [_SCRIPT], timeout=self._images.settings.step_timeout)
        except ValidationError as error:
            raise BuildError(explain(error.errors())) from None
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        async with contextlib.aclosing(processes.execute(machine.channel, start)) as output:
            async for item in output:
                if isinstance(item, ProcessInfo):
                    return item
                if item.kind != Kind.BEAT:
                    await report(decoder.decode(item.data))
        raise GuestError("The sandbox's agent sent no result.")
