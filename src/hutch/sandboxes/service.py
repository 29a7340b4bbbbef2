"""The parts of the sandbox service, put together."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Mapping

from ..home import Home
from ..host.backoff import attempts
from ..host.config import Config
from ..host.durable import kept
from ..host.keyring import Keyring
from ..host.processes import become_subreaper
from ..images import base
from ..images.catalog import Images
from ..models.requests import CreateSandbox
from ..models.team import DEFAULT_PROJECT
from ..models.team_requests import SetProject
from ..network.hub import Hub
from ..network.secrets import Secrets
from ..store import sandboxes as stored
from ..store.database import Database
from ..volumes.catalog import Volumes
from .access import Access
from .admission import Admission
from .adoption import Adoption
from .attachments import Attachments
from .background import Background
from .boots import Boots
from .builds import Builds
from .capacity import Capacity
from .changes import AccessChanges
from .directory import Directory
from .disk_guard import guard_host_disk
from .forks import Forks
from .freeze import recover
from .garbage import Garbage
from .interpreters import Interpreters
from .ledger import Ledger
from .lifecycle import Lifecycle
from .machine import Machine
from .mounts import Mounts
from .origins import Origins
from .pauses import Pauses
from .pools import Pools
from .pressure import Pressure
from .previews import Previews
from .projects import Projects
from .rewinds import Rewinds
from .sandbox import Sandbox
from .snapshots.capture import Capture
from .snapshots.catalog import Catalog
from .snapshots.taking import Taking
from .snapshots.vault import Vault
from .spares import Spares
from .supervisor import Supervisor
from .terminals import Terminals
from .usage import Usage
from .workshop import Supplies, Workshop

_LONGEST_SAVE_SECONDS = 3600
# Woken all at once, idle sandboxes would starve those that callers are waiting for.
_GREETING_SECONDS = 0.04


class Sandboxes:
    def __init__(self, home: Home, config: Config, supplies: Supplies, workshop: Workshop, database: Database) -> None:
        self.config, self.workshop, self.database = config, workshop, database
        self.background = background = Background()
        self.capacity = capacity = Capacity(workshop, config.capacity)
        self.directory = directory = Directory(database)
        self.projects, self.pressure = projects, pressure = Projects(database), Pressure(capacity, config, home.drained)
        admission = Admission(projects, pressure, directory)
        self.images = images = Images(
            config.images,
            database,
            workshop.parts,
            supplies.base,
            capacity.disk_spare,
            lambda project, size: projects.check(project, {"images": size}),
        )
        projects.meters["images"] = images.size
        projects.meters["volumes"] = lambda project: sum(each.size for each in self.volumes.of(project))
        self.snapshots = snapshots = Catalog(database, Vault(home.snapshots), workshop.parts, directory, background)
        self.origins = origins = Origins(workshop, images, snapshots)
        self.spares = Spares(workshop, background, config.pool.spares, origins.of_image("", base.NAME).recipe)
        self.keyring = keyring = Keyring(home.key)
        self.secrets = Secrets(database, keyring, workshop.gateway)
        access = Access(config.network, workshop.gateway, self.secrets, keyring, database, projects)
        self.boots = Boots(workshop, capacity, self.spares, access, background)
        self.volumes = Volumes(home.volumes, database, workshop.node, self._admit_volume)
        self.attachments = Attachments(self.volumes, directory, snapshots, background)
        self.previews = Previews(keyring, directory)
        self.pools = pools = Pools(database, origins, self.boots, self.spares, capacity, access, projects, background)
        images.changed.append(pools.refresh)
        snapshots.changed.append(pools.refresh)

        ledger = Ledger(database, background)
        capture = Capture(images, snapshots, origins, self.boots, capacity)
        self.lifecycle = lifecycle = Lifecycle(
            workshop,
            database,
            ledger,
            directory,
            snapshots,
            origins,
            pools,
            capacity,
            access,
            self.attachments,
            admission,
            background,
        )
        self.taking = Taking(config.snapshots, snapshots, capture, ledger, projects, background)
        self.pauses = Pauses(ledger, lifecycle, directory, snapshots, capture, origins, capacity, background)
        self.forks = Forks(database, ledger, lifecycle, snapshots, capture, origins, background)
        undoable = config.snapshots.kept_before_restore
        self.rewinds = Rewinds(undoable, ledger, lifecycle, snapshots, capture, origins, background)
        self.builds = Builds(workshop, images, snapshots, capture, origins, self.boots, capacity, access, admission)
        self.interpreters = Interpreters(
            config, images, self.builds, origins, snapshots, self.taking, lifecycle, pools, background
        )
        self.usage = Usage(directory, background)
        self.changes = AccessChanges(access, ledger, background)
        self.mounts = Mounts(access, ledger, lifecycle, self.pauses, background)

        self.terminals = Terminals(background)
        self.supervisor = Supervisor(ledger, lifecycle, self.pauses, self.mounts, self.terminals, background)
        self.adoption = Adoption(workshop, lifecycle, pools, background)
        self.garbage = Garbage(workshop, images, snapshots, origins, directory, self.spares, self.boots.templates)

    async def create(
        self, project: str, request: CreateSandbox, key: str | None = None, annotations: Mapping[str, object] = {}
    ) -> tuple[Sandbox, bool]:
        """As `Lifecycle.create`, for callers."""
        return await self.lifecycle.create(
            project, await self.interpreters.warm_start(project, request), key, annotations
        )

    async def set_project(self, name: str, request: SetProject) -> None:
        """Connections that the project may no longer have are cut when this returns."""

        async def change() -> None:
            await self.projects.set(name, request)
            for sandbox in self.directory:
                if sandbox.machine and sandbox.info.project == name:
                    self.lifecycle.access.grant(sandbox.machine, sandbox.record)
            await self.lifecycle.access.confirm()

        await self.background.finish(change())

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Takes over from the last daemon, and leaves every machine running for the next."""
        gateway = self.workshop.gateway
        try:
            await self.projects.load()
            await self.images.load()
            await self.secrets.load()
            await self.volumes.load()
            await self.snapshots.load(self.workshop.node)
            await self.pools.load({(DEFAULT_PROJECT, base.NAME): self.config.pool.size})
            await self.adoption.run(await self.database.run(stored.on_node, self.workshop.node))
            self.background.start(gateway.keep_running(await gateway.open()))
            for turn, sandbox in enumerate(reversed([each for each in self.directory if each.machine])):
                self.background.start(self._greet(sandbox, turn * _GREETING_SECONDS))
            self.background.start(guard_host_disk(self.capacity, self._in_use))
            self.background.start(self.garbage.keep_collecting())
            self.pauses.resume_interrupted()
            if self.pressure.drained:
                await self.pools.hold("drained")
            await self.pools.open()
            yield
        finally:
            await self.background.close()
            await self.spares.trim(0)
            self.boots.templates.clear()
            await asyncio.gather(
                *(m.detach() for m in (*self._in_use(), *self.pools.members(), *self.adoption.orphans))
            )
            gateway.detach() if any(self.workshop.directory.iterdir()) else await gateway.stop()

    def _admit_volume(self, project: str, size: int) -> contextlib.AbstractContextManager[None]:
        self.pressure.check(size)
        self.projects.check(project, {"volumes": size})
        return self.capacity.promising_disk(size)

    def _in_use(self) -> list[Machine]:
        return [*(sandbox.machine for sandbox in self.directory if sandbox.machine), *self.boots.scratch_machines]

    async def _greet(self, sandbox: Sandbox, delay: float) -> None:
        await asyncio.sleep(delay)
        async for _ in attempts(_LONGEST_SAVE_SECONDS):
            async with sandbox.changing:
                if not sandbox.machine or await recover(sandbox.machine):
                    break
        await self.terminals.await_viewers(sandbox)


@contextlib.asynccontextmanager
async def open_sandboxes(home: Home, config: Config, supplies: Supplies) -> AsyncIterator[Sandboxes]:
    become_subreaper()
    with contextlib.ExitStack() as undo:
        undo.callback((database := Database(home.database)).close)
        home.machines.mkdir(mode=0o700, exist_ok=True)
        hub = await Hub.open(home.network)
        undo.callback(lambda: hub.close(in_use=any(home.machines.iterdir())))
        node = kept(home.node, lambda: secrets.token_hex(6))
        undo.callback((workshop := Workshop(node, home, config, supplies, hub)).cgroups.close)
        sandboxes = Sandboxes(home, config, supplies, workshop, database)
        async with sandboxes.running():
            yield sandboxes
