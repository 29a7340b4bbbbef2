"""What the egress process keeps for one link."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Callable, Coroutine, Mapping
from ipaddress import IPv4Address, IPv4Network
from typing import Any

from ...models.rules import Address, Rule
from ...wire import Wire
from ..orders import Grant
from .journal import Journal
from .policy import Policy, Refused

MAX_TASKS = 1024
STAND_INS = IPv4Network("240.0.0.0/5")
_KEPT_NAMES = 4096
_BURST_SECONDS = 0.05


class Names:
    """A guest is given a stand-in for the address of a name that matters, so that a connection says which it meant."""

    def __init__(self, inherited: Names | None = None) -> None:
        self._stand_ins: OrderedDict[Address, str] = OrderedDict(inherited._stand_ins if inherited else {})
        self._real: OrderedDict[Address, str] = OrderedDict(inherited._real if inherited else {})

    def stand_in(self, name: str) -> IPv4Address:
        address = STAND_INS[int.from_bytes(hashlib.sha256(name.encode()).digest()[:4]) % STAND_INS.num_addresses]
        _remember(self._stand_ins, address, name)
        return address

    def behind(self, address: IPv4Address) -> str | None:
        return self._stand_ins.get(address)

    def give(self, address: Address, name: str) -> Address:
        _remember(self._real, address, name)
        return address

    def last_given_for(self, address: Address) -> str | None:
        """A real address may be that of many names."""
        return self._real.get(address)


def _remember(names: OrderedDict[Address, str], address: Address, name: str) -> None:
    names[address] = name
    names.move_to_end(address)
    if len(names) > _KEPT_NAMES:
        names.popitem(last=False)


class Guest:
    def __init__(self, grant: Grant, names: Names, journal: Journal) -> None:
        self.grant, self.names, self.policy = grant, names, Policy({"allow": [], "deny": []})
        self._journal = journal
        self.connections: set[asyncio.Task[None]] = set()
        # How many of its connections are known to be between two requests.
        self.resting = 0
        # Each with what says whether it may go on under new rules.
        self._tasks: dict[asyncio.Task[None], Callable[[], None] | None] = {}
        self._free_at = {"up": 0.0, "down": 0.0}

    @property
    def busy_with(self) -> int:
        return len(self._tasks)

    def follow(self, grant: Grant, mirrors: Mapping[tuple[str, int], list[Rule]]) -> None:
        """Also cuts the connections that it no longer allows."""
        self.grant, self.policy = grant, Policy(grant["rules"], mirrors)
        for name in self.policy.exact_names():  # The guest may remember it from another life.
            self.names.stand_in(name)
        for task, check in self._tasks.items():
            try:
                check and check()
            except Refused:
                task.cancel()

    def start(
        self, work: Callable[[], Coroutine[Any, Any, None]], check: Callable[[], None] | None = None
    ) -> asyncio.Task[None]:
        if len(self._tasks) >= MAX_TASKS:
            raise Refused(f"the limit is {MAX_TASKS} connections and lookups at once")
        self._tasks[task := asyncio.create_task(work())] = check
        task.add_done_callback(self._tasks.pop)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def refuse(self, what: str, why: object) -> None:
        self.note("refused", f"{what}: {why}")

    def note(self, type: str, message: str) -> None:
        self._journal.add(self.grant["sandbox"], type, message)

    async def pace(self, direction: str, size: int) -> None:
        """Waits until that many bytes are within the sandbox's bandwidth."""
        if rate := self.grant["rules"].get("bandwidth"):
            now = time.monotonic()
            self._free_at[direction] = max(self._free_at[direction], now - _BURST_SECONDS) + size / rate
            await asyncio.sleep(self._free_at[direction] - now)


class PacedWire:
    """The wire to a guest."""

    def __init__(self, wire: Wire, guest: Guest) -> None:
        self._wire, self._guest, self.finish = wire, guest, wire.finish
        self._unread = b""

    async def receive(self) -> bytes:
        self._unread = self._unread or await self._wire.receive()
        size = self._piece(len(self._unread))
        await self._guest.pace("up", size)
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

    async def send(self, data: bytes) -> None:
        while size := self._piece(len(data)):
            await self._guest.pace("down", size)
            await self._wire.send(data[:size])
            data = data[size:]

    def _piece(self, size: int) -> int:
        """Small enough that one connection's turn does not stall the others."""
        rate = self._guest.grant["rules"].get("bandwidth")
        return min(size, max(int(rate * _BURST_SECONDS), 1024)) if rate else size
