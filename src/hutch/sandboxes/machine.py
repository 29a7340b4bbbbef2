"""A machine: one running guest, with the cgroup, disk and link under it. A claim makes it a sandbox's."""

import asyncio
import contextlib
import hmac
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import NoneType

from ..guest.framing import READY
from ..host import namespaces
from ..host.backoff import attempts
from ..host.config import Limits
from ..host.processes import boot_id, reap_strays
from ..models.errors import HostError, HutchError, UnavailableError
from ..models.records import SandboxInfo, SnapshotInfo
from ..network.hub import HUB_ADDRESS
from ..runtimes.interface import Instance, Launch, Share, TooSlow
from ..volumes import disk
from ..volumes.catalog import file_of
from .allotment import Allotment
from .channel import CALL_SECONDS, Arguments, Channel
from .console import Console
from .doze import Doze
from .manifest import Manifest
from .memory import MemoryGuard
from .microvms import MicroVmAllotment, MicroVmMemory, clock, wake
from .origin import Guest, Origin, Recipe
from .port import Port
from .workshop import Workshop

NO_ACCESS: Arguments = {"certificates": "", "relied_on": False, "placeholders": {}}
_BOOT_SECONDS = 60
_ASK_THE_DOCTOR = "Run `hutch doctor`."
_KEEP_OPEN_FILES = (
    "What its processes had open on its volumes when it was saved must still be there. Nothing has been changed."
)
# Present until a caller could have run something. It is the host's word, since the guest's cannot be trusted.
_UNUSED = "unused"
_ORPHANED = "orphaned"
_DISPOSABLE = "disposable"


class ClaimFailed(HostError):
    pass


class Machine:
    """`channel` is for the daemon's own calls. Those of a sandbox's clients have another, to the same `port`.

    Both stand still for a snapshot, and `direct` is for the calls that see to that.
    """

    def __init__(self, workshop: Workshop, directory: Path, manifest: Manifest) -> None:
        self.id, self.directory, self.manifest = directory.name, directory, manifest
        self._runtime, self._console = workshop.runtimes.of(manifest.recipe), Console(directory)
        self.port = Port(
            partial(workshop.hub.socket_for, manifest.link), manifest.link.guest_address, manifest.first_key
        )
        self.channel, self.direct = Channel(self.port), Channel(self.port)
        host_tasks = self._runtime.host_tasks
        if manifest.recipe.shape:
            self.allotment: Allotment = MicroVmAllotment(
                manifest, host_tasks, self.disk_used, self.channel, self._stop_for
            )
            self.memory: MemoryGuard = MicroVmMemory(self.allotment, self.channel, self._console)
        else:
            self.allotment = Allotment(manifest, host_tasks, self.disk_used)
            self.memory = MemoryGuard(self.allotment, self.channel)
        self.cgroup = self.allotment.cgroup
        self.instance: Instance | None = None
        self._on_exit: Callable[[str], object] | None = None
        self._workshop, self._killed = workshop, False
        self._stopped_for: str | None = None
        self._exit: asyncio.Task[str] | None = None
        self._doze: Doze | None = None
        workshop.hub.keep(manifest.link)
        workshop.manifests[self.id] = manifest

    @classmethod
    def new(cls, workshop: Workshop, recipe: Recipe, inherited: Sequence[str] = ()) -> Machine:
        """It has nothing but its directory until `prepare` or `start`."""
        directory = workshop.directory / secrets.token_hex(6)
        manifest = Manifest(
            recipe=recipe,
            boot=boot_id(),
            secret=secrets.token_hex(32),
            first_key=secrets.token_hex(32),
            link=workshop.hub.reserve(directory.name),
            inherited=list(inherited),
            cgroup_version=workshop.cgroups.version,
            cgroup=workshop.cgroups.paths_for(directory.name),
            limits=workshop.limits.model_copy(update=vars(recipe.shape) if recipe.shape else {}),
            disk_blocks=workshop.disks.blocks,
        )
        try:
            directory.mkdir(mode=0o700)
            (directory / _UNUSED).touch()
            return cls(workshop, directory, manifest)
        except OSError as error:
            workshop.hub.release(manifest.link)
            shutil.rmtree(directory, ignore_errors=True)
            raise HostError(f"The sandbox did not start: {error}") from error

    @classmethod
    def reopen(cls, workshop: Workshop, directory: Path) -> Machine | None:
        """A machine of an earlier daemon's, alive or not. None if it never got as far as acquiring anything."""
        if not (manifest := Manifest.load(directory)):
            return None
        machine = cls(workshop, directory, manifest)
        if manifest.instance and (instance := machine._runtime.attach(manifest.instance, directory)):
            with contextlib.suppress(FileNotFoundError):  # It is exiting, as the watch on it will soon say.
                machine.allotment.attach_disk()
            machine._watch(instance)
        return machine

    @property
    def alive(self) -> bool:
        return self.instance is not None and not self._killed and self.instance.poll()

    @property
    def unused(self) -> bool:
        # Removing the marker is not flushed, so it says nothing after a reboot.
        return self.manifest.boot == boot_id() and (self.directory / _UNUSED).exists()

    @property
    def disposable(self) -> bool:
        return (self.directory / _DISPOSABLE).exists()

    async def prepare(self) -> None:
        """Makes it a spare, which `start` then has less to do for. Fails as that does."""
        async with self._starting() as console:
            self._acquire(background=True)
            with await self._launch() as launch:
                self._watch(await self._runtime.prepare(launch, console))
        self.doze()

    async def start(self, project: str, origin: Origin, background: bool) -> None:
        """A new guest's agent has answered when this returns. If it fails, it leaves nothing. Must not be cancelled."""
        manifest, guest = self.manifest, origin.guest
        manifest.project, manifest.edition, manifest.recipe = project, origin.edition, origin.recipe
        async with self._starting(_KEEP_OPEN_FILES if guest and guest.volumes else _ASK_THE_DOCTOR) as console:
            if not self.instance:
                self._acquire(background)
            self.cgroup.set_background(background)
            if guest:
                manifest.first_key = self.port.key = guest.key
                self.allotment.apply(guest.limits)
                manifest.limits = guest.limits
                self.allotment.lift()
            if self.instance:
                self._limit_disk(origin)
                with self.awake():
                    await self.instance.start(origin.state, console)
            else:
                with await self._launch(origin) as launch:
                    self._watch(await self._runtime.start(launch, origin.state, console))
            if guest:
                self.allotment.lower(guest.heap)
                self.allotment.limit_disk(guest.limits.disk)
        if not guest or origin.recipe.shape:
            async with self._starting():
                await self._await_agent(guest)
        self.cgroup.set_background(False)

    def when_it_exits(self, callback: Callable[[str], object] | None) -> None:
        """Replaces any earlier callback. It is called at once if that has already happened."""
        self._on_exit = callback
        if callback and self._exit and self._exit.done():
            callback(self._exit.result())

    async def claim(
        self,
        info: SandboxInfo,
        env: Mapping[str, str],
        access: Arguments,
        seconds: float,
        resumed: list[int] | None = None,
    ) -> None:
        """Gives the machine its identity, a new key and its limits. `resumed` are the ports of suspended calls."""
        metadata = {"id": info.id, "name": info.name, "tags": info.tags, "generation": info.generation}
        await self.assign(self._key(info.id), metadata, env, limits_of(info), access, seconds, resumed)

    async def assign(
        self,
        key: str,
        metadata: Arguments,
        env: Mapping[str, str],
        limits: Limits,
        access: Arguments,
        seconds: float = CALL_SECONDS,
        resumed: list[int] | None = None,
    ) -> None:
        arguments = {"new_key": key, "metadata": metadata, "env": env, "limits": vars(limits), "resumed": resumed}
        try:
            more = {"image": vars(self.manifest.recipe.settings), "access": access, **clock(self.manifest)}
            await self.channel.call("claim", arguments | more, NoneType, seconds=seconds)
            self.port.key = key
            # Only now, so that a machine that still answers to its first key still has its first limits.
            self.allotment.apply(limits)
        except (HutchError, OSError) as error:
            # A microVM's processes thaw during this call, and one that hangs it would do so again.
            hung = bool(self.manifest.recipe.shape) and isinstance(error.__cause__, TimeoutError)
            said = self.read_console() if hung or not self.alive else ""
            message = f"The sandbox could not be given its identity and limits: {error}\n{said}".strip()
            raise ClaimFailed(message) from (TooSlow(str(error)) if hung else error)

    def disk_used(self) -> int:
        return self.instance.disk_used(str(self.manifest.disk_device)) if self.instance else 0

    async def in_flight(self) -> bool:
        """Whether a connection to the outside may be in the middle of something."""
        return await self._workshop.gateway.in_flight(self.manifest.link.guest_address)

    async def end_connections(self) -> None:
        """Has the guest's connections to the outside refused or reset, and waits until it has heard."""
        await self._workshop.gateway.end_connections((link := self.manifest.link).guest_address)
        # Nothing can listen on port 0, and the answer comes after it has read all that was sent before.
        with contextlib.suppress(OSError), self._workshop.hub.socket_for(link) as probe:
            await asyncio.wait_for(asyncio.get_running_loop().sock_connect(probe, (link.guest_address, 0)), 1)

    def doze(self) -> None:
        if self._doze:
            self._doze.now()

    @contextlib.contextmanager
    def awake(self) -> Iterator[None]:
        assert self._doze
        self._doze.begin()
        try:
            yield
        finally:
            self._doze.end()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        """Whatever calls are made meanwhile."""
        assert self.instance
        with self.awake():
            self.instance.doze()
            try:
                yield
            finally:
                if self.alive:
                    self.instance.wake()

    async def between_calls(self) -> None:
        if self._doze:
            await self._doze.quiet.wait()

    def mark_used(self) -> None:
        (self.directory / _UNUSED).unlink(missing_ok=True)

    def mark_disposable(self, disposable: bool) -> None:
        """While a record changes machines, so that after a crash the one that it does not name is no orphan."""
        marker = self.directory / _DISPOSABLE
        marker.touch() if disposable else marker.unlink(missing_ok=True)

    def resume_claim(self, info: SandboxInfo) -> None:
        self.port.key = self._key(info.id)
        self.allotment.limits = limits_of(info)
        self.allotment.freeze_disk(False)
        self.allotment.memory_lifted = True  # The last daemon may have died in the middle of a snapshot.
        with contextlib.suppress(OSError):
            self.cgroup.limit_cpu(info.cpus)
        (self.directory / _ORPHANED).unlink(missing_ok=True)
        self.mark_disposable(False)

    def orphaned_since(self) -> float:
        """When it was first found without a record."""
        if not (marker := self.directory / _ORPHANED).exists():
            marker.touch()
        return marker.stat().st_mtime

    def read_console(self) -> str:
        text = self._console.read() + self._runtime.crash_report(self.directory)
        return text.replace("\0", "").replace("\r\n", "\n")

    def kill(self) -> None:
        """Never asks the guest for anything, so it works whatever state that is in."""
        if not self._killed:
            self._workshop.gateway.revoke(self.manifest.link.guest_address)
        self._on_exit, self._killed = None, True
        self.memory.cancel()
        self._hang_up("The sandbox has stopped.")
        if self.instance:
            self.instance.stop()
            with contextlib.suppress(OSError):
                self.cgroup.limit_cpu(None)  # Dying takes CPU time too.

    async def destroy(self) -> None:
        self.kill()
        if self._exit:
            await asyncio.wait([self._exit], timeout=10)
        await self.cgroup.remove()
        reap_strays()
        asyncio.get_running_loop().call_later(1, reap_strays)  # A process leaves its cgroup just before it is dead.
        await self.detach()
        self._workshop.cgroups.prune_above(self.cgroup.paths)
        self._workshop.gateway.revoke(self.manifest.link.guest_address)  # Again, for what it sent as it died.
        self._workshop.hub.release(self.manifest.link)
        del self._workshop.manifests[self.id]
        shutil.rmtree(self.directory)

    async def detach(self) -> None:
        """Lets go of it and leaves it as it is."""
        self._hang_up("The daemon is stopping.")
        await self.memory.stop()
        if self._doze:
            self._doze.close()
        if self._exit and self._exit.cancel():
            await asyncio.wait([self._exit])
        if self.instance:
            self.instance.detach()
        self.allotment.close()
        await self._console.close()
        self.instance = None

    @contextlib.asynccontextmanager
    async def _starting(self, advice: str = _ASK_THE_DOCTOR) -> AsyncIterator[int]:
        """Gives the console, and afterwards either records the instance or destroys the machine."""
        try:
            with contextlib.ExitStack() as undo:
                undo.callback(os.close, console := self._console.open_for_guest())
                yield console
            assert self.instance
            self.manifest.instance = self.instance.saved
            self.manifest.save(self.directory)
        except (OSError, HutchError) as error:
            said = self.read_console()
            await self.destroy()
            raise HostError(f"The sandbox did not start: {error}\n{advice}\n{said}".strip()) from error

    def _acquire(self, background: bool) -> None:
        self.manifest.save(self.directory)
        self.allotment.create()
        self.cgroup.set_background(background)

    async def _launch(self, origin: Origin | None = None) -> contextlib.closing[Launch]:
        workshop, manifest = self._workshop, self.manifest

        def mount_disk(target: Path) -> None:
            manifest.disk_device = workshop.disks.mount_new(target)
            self.allotment.attach_disk()
            self._limit_disk(origin)

        network = await namespaces.in_new_thread(partial(workshop.hub.plug_in, manifest.link, manifest.inherited))
        environment = {"HUTCH_KEY": manifest.first_key, "HUTCH_PEER": HUB_ADDRESS}
        rootfs = workshop.parts[manifest.recipe.rootfs]
        shares = [
            Share(path, each.read_only, partial(disk.mount, file_of(workshop.volumes, each.id)))
            for path, each in manifest.recipe.volumes.items()
        ]
        return contextlib.closing(
            Launch(
                self.directory,
                rootfs,
                workshop.agent,
                environment,
                self.cgroup,
                network,
                manifest.link.guest_address,
                manifest.recipe.shape,
                mount_disk,
                shares,
            )
        )

    def _limit_disk(self, origin: Origin | None) -> None:
        """Saved files need not fit the disk that they filled, so they get their whole size on top."""
        extra = origin.snapshot.size if origin and origin.snapshot and origin.guest else 0
        self.allotment.limit_disk(self.allotment.limits.disk + extra)

    async def _await_agent(self, guest: Guest | None) -> None:
        if not guest:
            try:  # The agent says when it is ready. Knocking before that would only slow it down.
                await self._console.said(READY, _BOOT_SECONDS)
            except TimeoutError:
                raise TooSlow(f"it did not boot within {_BOOT_SECONDS} s") from None
        if self.manifest.recipe.shape:
            return await wake(self.channel, self.manifest, guest)
        async for _ in attempts(CALL_SECONDS):
            with contextlib.suppress(UnavailableError):
                return await self.channel.call("ping", {}, NoneType)
            if self._exit and self._exit.done():
                raise HostError(self._exit.result())
        raise HostError("its agent did not answer in time")

    def _watch(self, instance: Instance) -> None:
        async def report_exit() -> str:
            how = await instance.wait()
            how = self._stopped_for or how
            if self._on_exit:
                self._on_exit(how)
            self._hang_up(f"The sandbox has stopped: {how}.")
            return how

        self.instance, self._exit = instance, asyncio.create_task(report_exit())
        self._console.follow()
        self._doze = self.port.usage = Doze(instance, self.channel)

    def _stop_for(self, why: str) -> None:
        if self.instance:
            self._stopped_for = why
            self.instance.stop()

    def _hang_up(self, why: str) -> None:
        for channel in (self.channel, self.direct):
            channel.close(partial(UnavailableError, why))
        self.port.close()

    def _key(self, sandbox: str) -> str:
        """Derived, so that it need not be stored. The guest never sees the secret."""
        return hmac.digest(self.manifest.secret.encode(), sandbox.encode(), "sha256").hex()


def limits_of(info: SandboxInfo | SnapshotInfo) -> Limits:
    return Limits(cpus=info.cpus, memory=info.memory, disk=info.disk, processes=info.processes)
