"""The rules of a sandbox's network, as people write them: a name, a wildcard or a CIDR, with or without ports."""

import re
from dataclasses import dataclass
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

from . import records
from .errors import InvalidError
from .units import format_size

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network
ANY = "*"
ALL_PORTS = range(1, 65536)
_LABEL = r"[a-z0-9_](?:[a-z0-9_-]{0,61}[a-z0-9_])?"
# A last label that is a number would make it an address to some resolvers.
_NAME = re.compile(rf"(?:{_LABEL}\.)*(?!\d+$|0x[0-9a-f]*$){_LABEL}")
_PORTS = r"(\d{1,5})(?:-(\d{1,5}))?"
_FORMS = "write one such as pypi.org, *.npmjs.org, db.example.com:5432, 10.0.0.0/8, [fd00::1]:443 or *:8000-8999"


@dataclass(frozen=True)
class Rule:
    """It has either a `name`, which may be `*` or start with `*.`, or a `network`."""

    name: str | None
    network: Network | None
    ports: range

    def __str__(self) -> str:
        network = self.network
        what = self.name or str(network.network_address if network and network.num_addresses == 1 else network)
        if self.ports == ALL_PORTS:
            return what
        ports = "-".join(map(str, dict.fromkeys([self.ports[0], self.ports[-1]])))
        return f"[{what}]:{ports}" if ":" in what else f"{what}:{ports}"

    @property
    def by_name(self) -> bool:
        return self.name not in (None, ANY)

    def names(self, name: str | None) -> bool:
        """`*.example.com` has every name below example.com, but not that itself."""
        if not self.name or not name or self.name == ANY:
            return False
        return name.endswith(self.name[1:]) if self.name[0] == ANY else name == self.name

    def matches(self, name: str | None, address: Address | None, port: int) -> bool:
        by_address = self.network is not None and address is not None and address in self.network
        return port in self.ports and (self.name == ANY or by_address or self.names(name))


@lru_cache(4096)
def parse_rule(text: str) -> Rule:
    given = text.strip().lower()
    if "://" in given:
        raise InvalidError(f"{text!r:.80} is a URL; give its host alone")
    patterns = (rf"():?{_PORTS}", rf"\[(.+)\](?::{_PORTS})?", rf"([^:]+):{_PORTS}")
    parts = next(filter(None, (re.fullmatch(pattern, given, re.ASCII) for pattern in patterns)), None)
    what, first, last = (parts[1] or ANY, parts[2], parts[3]) if parts else (given, None, None)
    ports = range(int(first), int(last or first) + 1) if first else ALL_PORTS
    if not ports or ports[0] not in ALL_PORTS or ports[-1] not in ALL_PORTS:
        raise InvalidError(f"{text!r:.80} has no possible port")
    if what == ANY:
        return Rule(ANY, None, ports)
    wildcard = "*." * what.startswith("*.")
    if name := host_name(what.removeprefix(wildcard)):
        return Rule(wildcard + name, None, ports)
    try:
        network = ip_network(what, strict=False)
    except ValueError:
        raise InvalidError(f"{text!r:.80} is not a rule; {_FORMS}") from None
    if network.network_address != ip_address(what.partition("/")[0]):
        raise InvalidError(f"{text!r:.80} is ambiguous; write {network}, or the address alone")
    return Rule(None, network, ports)


def describe_network(network: records.Network) -> str:
    if isinstance(network, str):
        return network
    lists = [f"{kind} {', '.join(network[kind]) or 'nothing'}" for kind in ("allow", "deny")]
    return "; ".join(lists + ([f"{format_size(network['bandwidth'])} a second"] if network["bandwidth"] else []))


def host_name(text: str) -> str | None:
    """In the form that rules compare. None if it is not a name, as an address is not."""
    try:
        name = text.removesuffix(".").encode("idna").decode().lower()
    except UnicodeError:
        return None
    return name if len(name) <= 253 and _NAME.fullmatch(name) else None
