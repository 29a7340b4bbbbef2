"""A machine: one running guest, with the cgroup, disk and link under it. A claim makes it a sandbox's."""

import asyncio
import contextlib
import hmac
import os
import secrets
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any

from pydantic import BaseModel

from ..host import namespaces
from ..host.backoff import attempts
from ..host.cgroups import open_cgroup
from ..host.config import Limits
from ..host.disks import Quota
from ..host.processes import boot_id, reap_strays
from ..models.errors import HostError, HutchError, UnavailableError
from ..models.records import SandboxInfo
from ..network.hub import Link
from ..runtimes.interface import Instance, Launch
from .channel import CALL_SECONDS, Arguments, Channel
from .console import Console
from .doze import Doze
from .workshop import Workshop

_BOOT_SECONDS = 60
_MANIFEST = "machine.json"
# Present until a caller could have run something. It is the host's word, since the guest's cannot be trusted.
_UNUSED = "unused"
_ORPHANED = "orphaned"


class ClaimFailed(HostError):
    pass


class Manifest(BaseModel):
    """What a later daemon needs to adopt the machine or clean up after it. Written before each is acquired."""

    project: str
    image: str
    runtime: str
    edition: str
    boot: str
    secret: str
    link: Link
    cgroup_version: int
    cgroup: dict[str, str]
    limits: Limits
    disk_blocks: int
    disk_device: str | None = None
    instance: dict[str, Any] | None = None


class Machine:
    def __init__(self, workshop: Workshop, directory: Path, manifest: Manifest) -> None:
        self.id, self.directory, self.manifest = directory.name, directory, manifest
        self.cgroup = open_cgroup(manifest.cgroup_version, manifest.cgroup)
        self.channel = Channel(
            partial(workshop.hub.socket_for, manifest.link), manifest.link.guest_address, self._key()
        )
        self._on_exit: Callable[[str], object] | None = None
        self._workshop = workshop
        self._console = Console(directory)
        self._instance: Instance | None = None
        self._exit: asyncio.Task[str] | None = None
        self._doze: Doze | None = None
        self._quota: Quota | None = None
        self._limits = manifest.limits
        workshop.hub.keep(manifest.link)

    @classmethod
    async def boot(cls, workshop: Workshop, project: str, image: str, background: bool) -> "Machine":
        """Returns once the agent answers. Leaves nothing behind if it fails. Must not be cancelled."""
        id = secrets.token_hex(6)
        manifest = Manifest(
            project=project,
            image=image,
            runtime=workshop.runtime.name,
            edition=workshop.edition(image),
            boot=boot_id(),
            secret=secrets.token_hex(32),
            link=workshop.hub.reserve(id),
            cgroup_version=workshop.cgroups.version,
            cgroup=workshop.cgroups.paths_for(id),
            limits=workshop.limits,
            disk_blocks=workshop.disks.blocks,
        )
        directory = workshop.directory / id
        machine = None
        try:
            directory.mkdir(mode=0o700)
            (directory / _UNUSED).touch()
            machine = cls(workshop, directory, manifest)
            await machine._start(background)
            return machine
        except (OSError, HutchError) as error:
            console = machine.read_console() if machine else ""
            if machine:
                await machine.destroy()
            else:
                workshop.hub.release(manifest.link)
                shutil.rmtree(directory, ignore_errors=True)
            raise HostError(f"The sandbox did not start: {error}\nRun `hutch doctor`.\n{console}".strip()) from error

    @classmethod
    def reopen(cls, workshop: Workshop, directory: Path) -> "Machine | None":
        """A machine of an earlier daemon's, alive or not. None if it never got as far as acquiring anything."""
        path = directory / _MANIFEST
        # A power cut, which ended the machine too, can leave the file empty or all zeros.
        if not path.exists() or not (text := path.read_bytes().strip(b"\0")):
            return None
        manifest = Manifest.model_validate_json(text)
        machine = cls(workshop, directory, manifest)
        if manifest.instance and (instance := workshop.runtime.attach(manifest.instance)):
            with contextlib.suppress(FileNotFoundError):  # It is exiting, as the watch on it will soon say.
                machine._quota = Quota(str(manifest.disk_device), manifest.disk_blocks)
            machine._watch(instance)
        return machine

    @property
    def alive(self) -> bool:
        return self._instance is not None and self._instance.poll()

    @property
    def unused(self) -> bool:
        # Removing the marker is not flushed, so it says nothing after a reboot.
        return self.manifest.boot == boot_id() and (self.directory / _UNUSED).exists()

    def when_it_exits(self, callback: Callable[[str], object] | None) -> None:
        """Replaces any earlier callback. It is called at once if that has already happened."""
        self._on_exit = callback
        if callback and self._exit and self._exit.done():
            callback(self._exit.result())

    async def claim(self, info: SandboxInfo, env: dict[str, str], seconds: float) -> None:
        """Gives the machine its identity, a new key and its limits."""
        metadata = {"id": info.id, "name": info.name, "tags": info.tags}
        try:
            await self._send_claim(self._key(info.id), metadata, env, _limits_of(info), seconds)
            # Only now, so that a machine that still answers to its first key still has its first limits.
            self._apply(_limits_of(info))
        except (HutchError, OSError) as error:
            raise ClaimFailed(f"The sandbox could not be given its identity and limits: {error}") from error

    async def rehearse_claim(self) -> None:
        await self._send_claim(self._key(), {"id": "unclaimed"}, {}, self._limits, CALL_SECONDS)

    def doze(self) -> None:
        if self._doze:
            self._doze.now()

    async def between_calls(self) -> None:
        if self._doze:
            await self._doze.quiet.wait()

    def mark_used(self) -> None:
        (self.directory / _UNUSED).unlink(missing_ok=True)

    def resume_claim(self, info: SandboxInfo) -> None:
        self.channel.key = self._key(info.id)
        self._limits = _limits_of(info)
        self.freeze_disk(False)
        (self.directory / _ORPHANED).unlink(missing_ok=True)

    def orphaned_since(self) -> float:
        """When it was first found without a record."""
        if not (marker := self.directory / _ORPHANED).exists():
            marker.touch()
        return marker.stat().st_mtime

    def freeze_disk(self, frozen: bool) -> None:
        """A frozen disk is full: the guest can read and remove files, but not take more of the host's space."""
        if self._quota:
            with contextlib.suppress(OSError):  # The disk has gone with the machine.
                self._quota.set(0 if frozen else self._limits.disk)

    def read_console(self) -> str:
        text = self._console.read() + self._workshop.runtime.crash_report(self.directory)
        return text.replace("\0", "")

    def kill(self, why: Callable[[], HutchError]) -> None:
        """Never asks the guest for anything, so it works whatever state that is in. Calls then raise `why()`."""
        self._on_exit = None
        self.channel.close(why)
        if self._instance:
            self._instance.stop()
            with contextlib.suppress(OSError):
                self.cgroup.limit_cpu(None)  # Dying takes CPU time too.

    async def destroy(self) -> None:
        self.kill(partial(UnavailableError, "The sandbox has stopped."))
        if self._exit:
            await asyncio.wait([self._exit], timeout=10)
        await self.cgroup.remove()
        reap_strays()
        asyncio.get_running_loop().call_later(1, reap_strays)  # A process leaves its cgroup just before it is dead.
        await self.detach()
        self._workshop.cgroups.prune_above(self.cgroup.paths)
        self._workshop.hub.release(self.manifest.link)
        shutil.rmtree(self.directory)

    async def detach(self) -> None:
        """Lets go of it and leaves it as it is."""
        self.channel.close(partial(UnavailableError, "The daemon is stopping."))
        if self._doze:
            self._doze.close()
        if self._exit and self._exit.cancel():
            await asyncio.wait([self._exit])
        if self._instance:
            self._instance.detach()
        if self._quota:
            self._quota.close()
        await self._console.close()
        self._instance = self._quota = None

    async def _start(self, background: bool) -> None:
        workshop, manifest, limits = self._workshop, self.manifest, self.manifest.limits
        self._save()
        self.cgroup.create()
        self.cgroup.limit_cpu(limits.cpus)
        self.cgroup.limit_memory(limits.memory)
        self.cgroup.limit_tasks(workshop.runtime.host_tasks(limits.processes))
        self.cgroup.set_background(background)
        with contextlib.ExitStack() as undo:
            network = await namespaces.in_new_thread(partial(workshop.hub.plug_in, manifest.link))
            undo.callback(os.close, network)
            undo.callback(os.close, console := self._console.open_for_guest())
            environment = {
                "HUTCH_KEY": self._key(),
                "HUTCH_ADDRESS": manifest.link.guest_address,
                "HUTCH_PEER": manifest.link.hub_address,
            }
            image = workshop.image(manifest.image)
            launch = Launch(
                self.id, self.directory, image, workshop.agent, environment, self.cgroup, network, self._mount_disk
            )
            self._watch(instance := await workshop.runtime.start(launch, console))
        manifest.instance = instance.saved
        self._save()
        await self._await_agent()
        self.cgroup.set_background(False)

    def _mount_disk(self, target: Path) -> None:
        self.manifest.disk_device = self._workshop.disks.mount_new(target)
        self._quota = Quota(self.manifest.disk_device, self.manifest.disk_blocks)
        self._quota.set(self._limits.disk)

    async def _await_agent(self) -> None:
        # The agent says when it is ready. Knocking before that would only slow it down.
        await self._console.written(_BOOT_SECONDS)
        async for _ in attempts(CALL_SECONDS):
            with contextlib.suppress(UnavailableError):
                return await self.channel.call("ping", {}, NoneType)
            if self._exit and self._exit.done():
                raise HostError(self._exit.result())
        raise HostError("its agent did not answer in time")

    def _watch(self, instance: Instance) -> None:
        async def report_exit() -> str:
            how = await instance.wait()
            if self._on_exit:
                self._on_exit(how)
            self.channel.close(partial(UnavailableError, f"The sandbox has stopped: {how}."))
            return how

        self._instance, self._exit = instance, asyncio.create_task(report_exit())
        self._console.follow()
        self._doze = self.channel.around_calls = Doze(instance, self.channel)

    async def _send_claim(
        self, key: str, metadata: Arguments, env: dict[str, str], limits: Limits, seconds: float
    ) -> None:
        arguments = {"new_key": key, "metadata": metadata, "env": env, "limits": vars(limits)}
        await self.channel.call("claim", arguments, NoneType, seconds=seconds)
        self.channel.key = key

    def _apply(self, limits: Limits) -> None:
        if limits.cpus != self._limits.cpus:
            self.cgroup.limit_cpu(limits.cpus)
        if limits.memory != self._limits.memory:
            self.cgroup.limit_memory(limits.memory)
        if limits.processes != self._limits.processes:
            self.cgroup.limit_tasks(self._workshop.runtime.host_tasks(limits.processes))
        if limits.disk != self._limits.disk and self._quota:
            self._quota.set(limits.disk)
        self._limits = limits

    def _key(self, sandbox: str = "") -> str:
        """Derived, so that it need not be stored. The guest never sees the secret."""
        return hmac.digest(self.manifest.secret.encode(), sandbox.encode(), "sha256").hex()

    def _save(self) -> None:
        draft = self.directory / f"{_MANIFEST}.new"
        draft.write_text(self.manifest.model_dump_json())
        draft.rename(self.directory / _MANIFEST)


def _limits_of(info: SandboxInfo) -> Limits:
    return Limits(cpus=info.cpus, memory=info.memory, disk=info.disk, processes=info.processes)
