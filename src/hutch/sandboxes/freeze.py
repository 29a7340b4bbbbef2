"""Saves a running guest without its callers losing a byte."""

import asyncio
import contextlib
from ipaddress import IPv4Address
from pathlib import Path
from types import NoneType
from typing import Annotated

from pydantic import BaseModel, Field

from ..host.backoff import attempts
from ..models.errors import ConflictError, HutchError, UnavailableError
from ..network.hub import is_guest_address
from ..runtimes.interface import time_to_move
from ..telemetry.logs import log
from .channel import CALL_SECONDS, Channel
from .machine import Machine
from .microvms import clock
from .origin import Guest

_ANSWER_SECONDS = 2


class _Frozen(BaseModel):
    busy: bool
    addresses: Annotated[list[IPv4Address], Field(max_length=100_000)]


class InFlight(ConflictError):
    """A save would cut a request of the guest's."""


class Freeze:
    """From `save` until `thaw`, the calls on a sandbox's channel stand still, and so do its agent's timeouts."""

    def __init__(self, machine: Machine, calls: Channel) -> None:
        assert machine.instance
        self._machine, self._instance, self._calls = machine, machine.instance, calls
        self._awake = contextlib.ExitStack()
        self._frozen = False
        self._stored = machine.disk_used()
        self.size = (held := machine.cgroup.memory_held()) + self._stored
        self.memory = machine.instance.memory_to_save(held)

    async def save(self, into: Path, gently: bool) -> Guest:
        """The guest's processes run on afterwards. Its connections to the outside are reset, so `gently` may raise."""

        async def settle() -> None:
            if gently and await machine.in_flight():
                raise InFlight("The sandbox has a request in flight.")
            await machine.end_connections()

        machine, cgroup, manifest = self._machine, self._machine.cgroup, self._machine.manifest
        self._frozen = True
        self._awake.enter_context(machine.awake())
        machine.port.hang_up(keep=1)
        # The daemon's own calls too: gVisor cannot save a connection from outside that is still being made.
        async with self._calls.suspending() as theirs, machine.channel.suspending() as ours:
            frozen = await machine.direct.call("freeze", {"ports": theirs + ours}, _Frozen)
        await machine.memory.stop()
        machine.port.hang_up()
        addresses = [*manifest.inherited, manifest.link.guest_address]
        bound = {str(address) for address in frozen.addresses if is_guest_address(address)}
        guest = Guest(
            key=machine.port.key,
            busy=frozen.busy,
            bound=[address for address in addresses if address in bound],
            addresses=addresses,
            limits=machine.allotment.limits,
            held=cgroup.memory_held(),
            stored=self._stored,
            heap=machine.allotment.heap(),
            volumes=list(manifest.recipe.volumes),
        )
        machine.allotment.lift()
        try:
            await self._instance.save(into, time_to_move(self.size), settle if frozen.busy else None)
        finally:
            machine.port.hang_up()
            with contextlib.suppress(OSError):  # It has died, or the host's disk is full.
                machine.allotment.lower(guest.heap)
                manifest.save(machine.directory)
        return guest

    def stop(self) -> None:
        """For a guest that is not meant to get any further than what was saved."""
        self._instance.doze()

    async def thaw(self) -> None:
        if not self._frozen:
            return
        self._frozen = False
        machine = self._machine
        with self._awake:
            if machine.alive:
                self._instance.wake()
                machine.memory.start()
                await thaw(machine, self._calls.suspended_ports + machine.channel.suspended_ports)
            if machine.alive:
                await asyncio.gather(self._calls.resume(machine.port), machine.channel.resume(machine.port))


async def recover(machine: Machine) -> bool:
    """From a save in which the last daemon may have died. False if its agent has not answered yet."""

    async def answers() -> bool:
        with contextlib.suppress(HutchError):
            await machine.direct.call("ping", {}, NoneType, seconds=_ANSWER_SECONDS)
            return True
        return False

    if machine.instance:
        with machine.awake():
            await machine.instance.recover(answers)
    return await thaw(machine, [])


async def thaw(machine: Machine, ports: list[int]) -> bool:
    """Calls that were suspended and are not among `ports` end. False if the agent is there but has not answered."""
    async for _ in attempts(CALL_SECONDS):
        try:
            await machine.direct.call("thaw", {"ports": ports, **clock(machine.manifest)}, NoneType)
            return True
        except HutchError as error:
            if not isinstance(error, UnavailableError) or not machine.alive:
                return True
    log.warning("an agent did not take the end of a snapshot", machine=machine.id)
    return False
