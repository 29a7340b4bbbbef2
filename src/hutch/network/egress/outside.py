"""Connections to the world: direct, or through the owner's proxy."""

import asyncio
import base64
import contextlib
import socket
import ssl
from collections.abc import Callable, Sequence
from functools import cached_property
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

import aiohappyeyeballs
import dns.exception
import h11

from ...models.rules import Address, host_name, parse_rule
from ...wire import Replayed, Wire
from ..authority import Authority
from ..orders import Secret, Settings
from ..tls import TlsWire
from .mirrors import Mirrors
from .policy import Refused
from .ranges import closed_range, plain
from .resolver import Resolver
from .sockets import wire_on

CONNECT_SECONDS = 30
_NEXT_ADDRESS_SECONDS = 0.25
# Names that mean something only where they are looked up, which for a proxy is not here.
_LOCAL_ENDINGS = (".localhost", ".local", ".localdomain", ".internal", ".home.arpa")


class Outside:
    """What all guests share."""

    def __init__(self, settings: Settings, secrets: dict[str, Secret]) -> None:
        self.secrets = secrets
        self.resolver, self.mirrors = Resolver(settings["resolvers"]), Mirrors(settings["mirrors"])
        self.authority, self._certificates = Authority(settings["authority"]), settings["certificates"]
        self._proxy = urlsplit(settings["proxy"]) if settings["proxy"] else None
        self._direct = [parse_rule(rule) for rule in settings["no_proxy"]]

    @cached_property
    def proxy_headers(self) -> list[tuple[bytes, bytes]]:
        if not self._proxy or self._proxy.username is None:
            return []
        login = f"{unquote(self._proxy.username)}:{unquote(self._proxy.password or '')}"
        return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode()))]

    def is_proxied(self, name: str | None, address: Address | None = None) -> bool:
        """Private addresses, and names that can only be private, are never."""
        if not self._proxy or (address and closed_range(address)):
            return False
        if name and ("." not in name or name.endswith(_LOCAL_ENDINGS)):
            return False
        return not any(rule.matches(name, address, rule.ports[0]) for rule in self._direct)

    async def connect(self, undo: contextlib.AsyncExitStack, addresses: list[Address], port: int) -> Wire:
        families = {4: socket.AF_INET, 6: socket.AF_INET6}
        return await _connect(
            undo, [(families[a.version], socket.SOCK_STREAM, 0, "", (str(a), port)) for a in addresses]
        )

    async def connect_by_name(
        self, undo: contextlib.AsyncExitStack, name: str, port: int, check: Callable[[Address], None]
    ) -> Wire:
        """To one of its addresses that passes `check`: IPv4 first."""
        failure: Exception = ConnectionError(f"{name} has no address")
        for version in (4, 6):
            try:
                if allowed := passing(await self.resolver.addresses(name, version), check):
                    return await self.connect(undo, allowed, port)
            except (Refused, OSError, dns.exception.DNSException) as error:
                if version == 4 or not isinstance(failure, Refused):
                    failure = ConnectionError(str(error)) if isinstance(error, dns.exception.DNSException) else error
        raise failure

    async def connect_for_owner(self, undo: contextlib.AsyncExitStack, host: str, port: int) -> Wire:
        """To a host that no guest chose, which the host's own means resolve."""
        return await _connect(undo, await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM))

    async def connect_in_public(self, undo: contextlib.AsyncExitStack, host: str, port: int) -> Wire:
        """To a host that a caller chose who may open no private address."""

        def check(address: Address) -> None:
            if closed := closed_range(plain(address)):
                raise Refused(f"{address} is {closed[1]}, and the sandbox's project may open none")

        if name := host_name(host):
            return await self.connect_by_name(undo, name, port, check)
        check(address := ip_address(host))
        return await self.connect(undo, [address], port)

    async def connect_to_proxy(self, undo: contextlib.AsyncExitStack) -> Wire:
        assert self._proxy
        host, secure = str(self._proxy.hostname), self._proxy.scheme == "https"
        wire = await self.connect_for_owner(undo, host, self._proxy.port or (443 if secure else 80))
        return await self.secure(wire, host) if secure else wire

    async def tunnel(self, undo: contextlib.AsyncExitStack, host: str, port: int) -> Wire:
        wire, http, target = await self.connect_to_proxy(undo), h11.Connection(h11.CLIENT), authority_of(host, port)
        request = h11.Request(
            method="CONNECT", target=target, headers=[(b"Host", target.encode()), *self.proxy_headers]
        )
        await wire.send(http.send(request) + http.send(h11.EndOfMessage()))
        try:
            while not isinstance(reply := http.next_event(), h11.Response):
                if reply is h11.NEED_DATA:
                    http.receive_data(await wire.receive())
        except h11.ProtocolError:
            raise Refused("the upstream proxy did not answer in HTTP") from None
        if reply.status_code >= 300:
            raise Refused(f"the upstream proxy answered {reply.status_code}")
        return Replayed(wire, http.trailing_data[0])

    async def secure(self, wire: Wire, host: str) -> Wire:
        """Raises ssl.SSLCertVerificationError unless the other end is `host`."""
        return await TlsWire(wire, self._trust, host).shake_hands()

    @cached_property
    def _trust(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Companies' own authorities often fail it.
        context.set_alpn_protocols(["http/1.1"])
        if self._certificates:
            context.load_verify_locations(cadata=self._certificates)
        return context


def passing(addresses: list[Address], check: Callable[[Address], None]) -> list[Address]:
    """Raises if there are some and none passes."""
    passed, refusal = [], None
    for address in addresses:
        try:
            check(address)
            passed.append(address)
        except Refused as error:
            refusal = error
    if refusal and not passed:
        raise refusal
    return passed


def authority_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def name_in(authority: bytes) -> str | None:
    """The name in a Host header. None for an address, or for anything else."""
    host, _, port = authority.decode("latin-1").partition(":")
    return host_name(host) if host.isascii() and (not port or port.isdecimal()) else None


async def _connect(undo: contextlib.AsyncExitStack, candidates: Sequence[aiohappyeyeballs.AddrInfoType]) -> Wire:
    async with asyncio.timeout(CONNECT_SECONDS):
        made = await aiohappyeyeballs.start_connection(candidates, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
    return await undo.enter_async_context(wire_on(made))
