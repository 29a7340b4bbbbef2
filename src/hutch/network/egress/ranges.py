"""The addresses that only a rule with their CIDR opens."""

import socket
import struct
from ipaddress import IPv4Address, IPv6Address, ip_network

from ...models.rules import Address, Network

_CLOSED = {
    "a private address": (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7", "fec0::/10", "64:ff9b:1::/48"),
    ),
    "a link-local or metadata address": ("169.254.0.0/16", "168.63.129.16/32", "192.0.0.0/24", "fe80::/10"),
    "an address of the host": ("0.0.0.0/8", "127.0.0.0/8", "::/127"),
    "an address of Hutch's own": ("198.18.0.0/15",),
    "a reserved address": (
        *("192.0.2.0/24", "192.88.99.0/24", "198.51.100.0/24", "203.0.113.0/24", "224.0.0.0/4", "240.0.0.0/4"),
        *("2001::/23", "2001:db8::/32", "2002::/16", "3fff::/20", "::/3", "4000::/2", "8000::/1"),
    ),
}
_RANGES = [(ip_network(network), what) for what, networks in _CLOSED.items() for network in networks]
# Clouds' metadata services inside private ranges, which a rule for the whole range should not open.
_METADATA = [ip_network(each) for each in ("100.100.100.200/32", "fd20:ce::254/128", "fd00:ec2::/112")]
_NAT64 = ip_network("64:ff9b::/96")
_GET_ROUTE, _NEW_ROUTE, _REQUEST, _DESTINATION, _UNICAST = 26, 24, 1, 1, 1
_ROUTE_HEADER = struct.Struct("=IHH8x BB6xI HH")
_AS_IN_THE_TABLE, _SITE = 0x2000, 48


def plain(address: Address) -> Address:
    """The IPv4 address that an IPv6 one stands for, if it does."""
    if isinstance(address, IPv6Address):
        return address.ipv4_mapped or (IPv4Address(address.packed[-4:]) if address in _NAT64 else address)
    return address


def closed_range(address: Address) -> tuple[Network, str] | None:
    """The widest CIDR that counts as naming it, and what it is. None if it is public."""
    for network in _METADATA:
        if address in network:
            return network, "a link-local or metadata address"
    for network, what in _RANGES:
        if address in network:
            return network, what
    route_type, prefix = _route_to(address)
    if route_type != _UNICAST:
        return ip_network((address, address.max_prefixlen // 4), strict=False), "an address of the host"
    if address.version == 6 and prefix >= _SITE:  # A LAN's IPv6 addresses are commonly public ones.
        return ip_network((address, _SITE), strict=False), "on the host's own network"
    return None


def _route_to(address: Address) -> tuple[int, int]:
    """Its type and the length of its prefix. Asks the kernel each time, since addresses come and go."""
    family, size = socket.AF_INET if address.version == 4 else socket.AF_INET6, len(address.packed)
    header = _ROUTE_HEADER.pack(
        _ROUTE_HEADER.size + size, _GET_ROUTE, _REQUEST, family, 8 * size, _AS_IN_THE_TABLE, 4 + size, _DESTINATION
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(header + address.packed)
        reply = kernel.recv(4096)
    kind, prefix, route_type = struct.unpack_from("=4xH11xB5xB", reply)
    return (route_type, prefix) if kind == _NEW_ROUTE else (_UNICAST, 0)
