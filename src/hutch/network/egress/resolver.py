"""Looks names up, with the owner's resolvers or the host's."""

import contextlib
import os
from ipaddress import ip_address

import dns.asyncresolver
import dns.exception
import dns.name
import dns.nameserver
import dns.rdatatype
import dns.resolver

from ...models.rules import Address, parse_rule

_HOSTS_SETTINGS = "/etc/resolv.conf"
_SECONDS, _ATTEMPT_SECONDS = 8.0, 2.0
_KEPT, _MOST_ADDRESSES = 10_000, 32


class _Addresses(dns.resolver.LRUCache):
    """Other answers can be large, and a name that is missing may be about to appear."""

    def put(self, key: dns.resolver.CacheKey, value: dns.resolver.Answer) -> None:
        if value.rdtype in (dns.rdatatype.A, dns.rdatatype.AAAA) and 0 < len(value) <= _MOST_ADDRESSES:
            super().put(key, value)


class Resolver:
    def __init__(self, servers: list[str]) -> None:
        self._resolver = dns.asyncresolver.Resolver(configure=False)
        self._resolver.cache = _Addresses(_KEPT)
        self._resolver.use_edns(0, payload=1232)
        self._resolver.nameservers = [
            dns.nameserver.Do53Nameserver(
                str(rule.network.network_address), rule.ports[0] if len(rule.ports) == 1 else 53
            )
            for rule in map(parse_rule, servers)
            if rule.network
        ]
        self._follows_host, self._read_at = not servers, 0

    async def records(self, name: str, kind: dns.rdatatype.RdataType) -> dns.resolver.Answer:
        """Raises dns.resolver.NXDOMAIN, or another DNSException if there is no answer."""
        self._follow_host()
        self._resolver.timeout = _ATTEMPT_SECONDS
        question = dns.name.from_text(name)
        return await self._resolver.resolve(question, kind, raise_on_no_answer=False, lifetime=_SECONDS, search=False)

    async def addresses(self, name: str, version: int) -> list[Address]:
        answer = await self.records(name, dns.rdatatype.A if version == 4 else dns.rdatatype.AAAA)
        return [ip_address(record.address) for record in answer]

    async def any_addresses(self, name: str) -> list[Address]:
        return await self.addresses(name, 4) or await self.addresses(name, 6)

    def _follow_host(self) -> None:
        with contextlib.suppress(OSError, dns.exception.DNSException):  # Then no name resolves.
            if self._follows_host and (changed_at := os.stat(_HOSTS_SETTINGS).st_mtime_ns) != self._read_at:
                self._resolver.nameservers = dns.resolver.Resolver(_HOSTS_SETTINGS).nameservers
                self._read_at, self._resolver.cache = changed_at, _Addresses(_KEPT)
