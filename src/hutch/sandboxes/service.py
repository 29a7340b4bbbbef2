"""The parts of the sandbox service, put together."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

from ..home import Home
from ..host.config import Config
from ..host.durable import write_durably
from ..host.processes import become_subreaper
from ..images import base
from ..network.hub import Hub
from ..store import sandboxes as stored
from ..store.database import Database
from .adoption import Adoption
from .background import Background
from .capacity import Capacity
from .directory import Directory
from .disk_guard import guard_host_disk
from .lifecycle import Lifecycle
from .pools import Pools
from .terminals import Terminals
from .workshop import Supplies, Workshop

DEFAULT_PROJECT = "default"


class Sandboxes:
    def __init__(self, node: str, config: Config, workshop: Workshop, database: Database) -> None:
        self.node, self.workshop = node, workshop
        self._config, self.database = config, database
        self._background = background = Background()
        self.capacity = Capacity(workshop, config.capacity)
        self.directory = Directory(database)
        self.pools = Pools(workshop, database, self.capacity, background)
        self.lifecycle = Lifecycle(node, workshop, database, self.directory, self.pools, self.capacity, background)
        self.terminals = Terminals(background)
        self.adoption = Adoption(workshop, self.lifecycle, self.pools, background)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Takes over from the last daemon, and leaves every machine running for the next."""
        try:
            await self.pools.load({(DEFAULT_PROJECT, base.NAME): self._config.pool.size})
            await self.adoption.run(await self.database.run(stored.on_node, self.node))
            for sandbox in self.directory:
                if sandbox.machine:
                    self._background.start(self.terminals.await_viewers(sandbox))
            self._background.start(guard_host_disk(self.capacity, self.directory))
            await self.pools.open()
            yield
        finally:
            await self._background.close()
            claimed = [sandbox.machine for sandbox in self.directory if sandbox.machine]
            await asyncio.gather(*(m.detach() for m in (*claimed, *self.pools.members(), *self.adoption.orphans)))


@contextlib.asynccontextmanager
async def open_sandboxes(home: Home, config: Config, supplies: Supplies) -> AsyncIterator[Sandboxes]:
    become_subreaper()
    with contextlib.ExitStack() as undo:
        undo.callback((database := Database(home.database)).close)
        home.machines.mkdir(mode=0o700, exist_ok=True)
        hub = await Hub.open(home.network)
        undo.callback(lambda: hub.close(in_use=any(home.machines.iterdir())))
        undo.callback((workshop := Workshop(home, config, supplies, hub)).cgroups.close)
        sandboxes = Sandboxes(_node_id(home), config, workshop, database)
        async with sandboxes.running():
            yield sandboxes


def _node_id(home: Home) -> str:
    if not home.node.exists():
        write_durably(home.node, secrets.token_hex(6))
    return home.node.read_text().strip()
