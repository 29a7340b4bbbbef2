"""One TCP connection of a guest's to the world."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from ipaddress import IPv4Address

import dns.exception

from ...models.rules import Address, parse_rule
from ...wire import Replayed, Wire, end, join
from ..orders import Secret
from ..tls import TlsWire
from .greeting import Greeting, read_greeting
from .guest import STAND_INS, Guest
from .outside import CONNECT_SECONDS, Outside
from .policy import Refused
from .web import Intercepted, Watched

Accept = Callable[[contextlib.AsyncExitStack], Awaitable[Wire]]
# Servers here host many names, so what does not say which it wants cannot be let through unread.
_WEB_PORTS = (80, 443)
_PROXYS_LOOKUP_SECONDS = 2


class Flow:
    """It is to a `name`, if the guest used a stand-in, and otherwise to an `address`."""

    def __init__(self, outside: Outside, guest: Guest, destination: IPv4Address, port: int) -> None:
        self.outside, self.guest, self.port = outside, guest, port
        self.name = guest.names.behind(destination)
        self.address: Address | None = None if self.name else destination
        self.host = self.name or str(destination)
        self.proxied = outside.is_proxied(self.name, self.address)
        # Proxies commonly refuse to tunnel to this port, and want its requests one by one.
        self.by_request = self.proxied and port == 80
        self._likely_name = guest.names.last_given_for(destination)
        self._addresses: list[Address] = []
        self._greeting: Greeting | None = None
        self._unread = False

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"

    def check(self) -> None:
        """Whether the rules allow it as far as it has got."""
        policy = self.guest.policy
        if self.address and self.address in STAND_INS:
            raise Refused("it is not an address that this sandbox has looked up")
        for address in [*self._addresses] if self._addresses else [self.address]:
            policy.check(self.name, address, self.port)
        if self._unread and self.address:
            policy.check(self._likely_name, self.address, self.port)
        if (greeting := self._greeting) and greeting.kind == "tls":
            # Drivers of databases often name no host.
            self.check_claim(greeting.name or (None if self.port in _WEB_PORTS else self.name), "TLS")
        elif greeting and greeting.data and self._unread:
            may_hide_a_name = greeting.kind == "http" or (greeting.kind == "other" and self.port in _WEB_PORTS)
            if may_hide_a_name and self._needs_reading():
                raise Refused("it is not HTTP/1 or TLS, or began before there were rules with names")

    def check_claim(self, name: str | None, protocol: str) -> None:
        """The name that the guest asks the server for must be allowed too, since one server has many."""
        try:
            self.guest.policy.check(name, next(iter(self._addresses), self.address), self.port)
        except Refused as refusal:
            if self.name and name == self.name:
                raise
            raise Refused(f"it asked by {protocol} for {name or 'no name'}: {refusal}") from None

    def secrets_for(self, name: str | None) -> list[Secret]:
        attached = (self.outside.secrets.get(key) for key in self.guest.grant["secrets"])
        return [s for s in attached if s and any(parse_rule(h).matches(name, None, self.port) for h in s["hosts"])]

    async def run(self, accept: Accept) -> None:
        self.check()
        async with contextlib.AsyncExitStack() as undo:
            mirrored = (self.name, self.port) in self.outside.mirrors.rules
            server = None if mirrored else await self.connect(undo)
            self.check()
            client = await accept(undo)
            greeting = await _greeting(client, None if self.by_request else server)
            self._greeting, client = greeting, Replayed(client, greeting.data)
            if greeting.kind == "http" and (mirrored or self.by_request or self._needs_reading()):
                return await Watched(client, self, server).run()
            self._unread = greeting.kind != "tls"
            self.check()
            if greeting.name and (mirrored or self.secrets_for(greeting.name)):
                context = self.outside.authority.context_for(greeting.name)
                return await Intercepted(
                    await TlsWire(client, context).shake_hands(), self, server, greeting.name
                ).run()
            if self.by_request or not server:
                self.by_request = False
                server = await self.connect(undo)
            return await join(client, server)

    async def connect(self, undo: contextlib.AsyncExitStack) -> Wire:
        outside = self.outside
        if self.proxied and self.name:
            await self._look_before_the_proxy(self.name)
        if self.proxied:
            async with asyncio.timeout(CONNECT_SECONDS):
                return await (
                    outside.connect_to_proxy(undo) if self.by_request else outside.tunnel(undo, self.host, self.port)
                )
        if self.address:
            return await outside.connect(undo, [self.address], self.port)
        return await outside.connect_by_name(undo, self.host, self.port, self._take_address)

    def _take_address(self, address: Address) -> None:
        self.guest.policy.check(self.name, address, self.port)
        self._addresses.append(address)

    async def _look_before_the_proxy(self, name: str) -> None:
        """The proxy makes its own choice, so every address has to pass. Behind one, most names have none here."""
        found: list[Address] = []
        with contextlib.suppress(dns.exception.DNSException, OSError):
            async with asyncio.timeout(_PROXYS_LOOKUP_SECONDS):
                for version in (4, 6):
                    found += await self.outside.resolver.addresses(name, version)
        for address in found:
            self._take_address(address)
        if found and not self.outside.is_proxied(name, found[0]):
            self.proxied = self.by_request = False

    def _needs_reading(self) -> bool:
        """Whether it matters which name a request is for."""
        policy = self.guest.policy
        return policy.denies_names or not policy.permits(None, self.port, next(iter(self._addresses), self.address))


async def _greeting(client: Wire, server: Wire | None) -> Greeting:
    """In some protocols the server speaks first, so what it says is passed on meanwhile."""
    reading = asyncio.create_task(read_greeting(client))
    waits: list[asyncio.Task[object]] = [reading]
    try:
        while server and not reading.done():
            waits[1:] = [speaking := asyncio.create_task(server.receive())]
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            if not speaking.done():
                break
            if not (data := speaking.result()):
                await client.finish()
                break
            await client.send(data)
        return await reading
    finally:
        await end(*waits)
