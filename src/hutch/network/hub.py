"""A network namespace of the home's own, in which every sandbox's link ends.

The hub leads nowhere and forwards nothing, and the host's own interfaces, routes and firewall are never touched. The
daemon calls agents through sockets made inside it, and the egress process hears guests through its `Taps`.
"""

import contextlib
import fcntl
import os
import random
import socket
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from pathlib import Path

from ..host import namespaces, programs

# Reserved for testing network devices, so no real destination is in it.
_ADDRESSES = IPv4Network("198.19.0.0/16")
_SLOTS = _ADDRESSES.num_addresses - 2
# The same on every link, so that it still holds in a restored guest.
HUB_ADDRESS = "198.18.0.1"
_HUB_MAC, _GUEST_MAC = "02:00:00:00:00:01", "02:00:00:00:00:02"
MTU = 65000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
# A new namespace copies these from the host, which may well forward.
_SETTINGS = {
    "ipv4/ip_forward": 0,
    "ipv4/conf/all/rp_filter": 1,
    "ipv4/conf/default/rp_filter": 1,
    "ipv4/icmp_ratemask": 0,
    "ipv4/tcp_syncookies": 0,
}
_NO_IPV6 = Path("/proc/sys/net/ipv6/conf/default/disable_ipv6")
IP_PKTINFO = 8
QUEUE_LENGTH = 10_000
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x4004_54CA, 0x1001
_CATCH_ALL = "127.0.0.1", 1
_SOCKET_BUFFER = 1 << 20
# Every address is the hub's own, but for those of guests.
_ROUTES = "link set lo up\nroute replace local default dev lo\n" + "".join(
    f"link set {tap} txqueuelen {QUEUE_LENGTH} up\naddress add {HUB_ADDRESS}/32 dev {tap}\n"
    for tap in ("asked", "refused")
)
_FIREWALL = f"""
table ip hutch
delete table ip hutch
table ip hutch {{
    set rates {{ type ipv4_addr; flags dynamic, timeout; timeout 10s; size 65535; }}
    chain too_many {{ meta l4proto tcp reject with tcp reset; drop; }}
    chain prerouting {{
        type filter hook prerouting priority mangle; policy drop;
        iifname "asked" meta l4proto tcp tproxy to {_CATCH_ALL[0]}:{_CATCH_ALL[1]} accept
        iifname "refused" meta l4proto tcp reject with tcp reset
        iifname "refused" reject with icmp type port-unreachable
        iifname != "h*" drop
        tcp flags & (syn | ack) != syn accept
        fib saddr . iif oif missing drop
        update @rates {{ ip saddr limit rate over 2000/second burst 2000 packets }} goto too_many
        udp dport 53 accept
        dup to {HUB_ADDRESS[:-1]}2 device "asked" drop
    }}
}}
"""


@dataclass(frozen=True)
class Taps:
    """Descriptors. Each packet that would open something is read from `asked`, and goes no further by itself.

    Written back there, its connection arrives at `listener`. Written to `refused`, the hub answers it with a refusal.
    """

    asked: int
    refused: int
    listener: int
    dns: int


@dataclass(frozen=True)
class Link:
    """A veth pair. It needs no undoing: it goes with the sandbox's namespace when the sandbox exits."""

    interface: str
    slot: int

    @property
    def guest_address(self) -> str:
        return str(_ADDRESSES[self.slot + 1])


class Hub:
    def __init__(self, path: Path, namespace: int) -> None:
        self._path, self._namespace = path, namespace
        self._host_namespace = os.open(_OWN_NAMESPACE, os.O_RDONLY)
        self._taken: set[int] = set()
        self._next = random.randrange(_SLOTS)

    @classmethod
    async def open(cls, path: Path) -> Hub:
        """A mount at `path` keeps the namespace alive while no daemon runs."""
        if not _is_namespace(path):
            await namespaces.in_new_thread(lambda: _create(path))
        return cls(path, os.open(path, os.O_RDONLY))

    def reserve(self, machine: str) -> Link:
        """Addresses go round in turn, because the kernel takes a moment to remove a dead sandbox's link."""
        while self._next in self._taken:
            self._next = (self._next + 1) % _SLOTS
        link = Link(f"h{machine}", self._next)
        self.keep(link)
        self._next = (self._next + 1) % _SLOTS
        return link

    def keep(self, link: Link) -> None:
        self._taken.add(link.slot)

    def release(self, link: Link) -> None:
        self._taken.discard(link.slot)

    def plug_in(self, link: Link, inherited: Sequence[str] = ()) -> int:
        """Makes a namespace with the guest's end of `link` in it. Call it on a new thread, and close the result.

        The guest also has the `inherited` addresses, for the sake of sockets in a snapshot. They mean nothing outside.
        """
        namespaces.unshare(namespaces.NETWORK)
        _disable_ipv6()
        guest = os.open(_OWN_NAMESPACE, os.O_RDONLY)
        try:
            hub_end = f"name {link.interface} address {_HUB_MAC} mtu {MTU} netns /proc/self/fd/{self._namespace}"
            pair = f"link add eth0 address {_GUEST_MAC} mtu {MTU} type veth peer {hub_end}\nlink set lo up\n"
            commands = pair + _configure("eth0", dict.fromkeys([link.guest_address, *inherited]), HUB_ADDRESS, _HUB_MAC)
            commands += f"route add default via {HUB_ADDRESS}\n"
            programs.run("ip", "-batch", "-", input=commands, pass_fds=[self._namespace])
            namespaces.enter_network(self._namespace)
            commands = _configure(link.interface, [HUB_ADDRESS], link.guest_address, _GUEST_MAC)
            programs.run("ip", "-batch", "-", input=commands)
        except BaseException:
            os.close(guest)
            raise
        return guest

    def open_taps(self, undo: contextlib.ExitStack) -> Taps:
        """There can be only one set at a time. While there is none, guests reach nothing."""
        with self._inside():
            asked, refused = (_open_tap(name, undo) for name in ("asked", "refused"))
            programs.run("ip", "-batch", "-", input=_ROUTES)
            listener, dns = (
                undo.enter_context(socket.socket(type=kind)) for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM)
            )
            for option in (socket.SO_SNDBUF, socket.SO_RCVBUF):  # Or a guest that does not read could take far more.
                listener.setsockopt(socket.SOL_SOCKET, option, _SOCKET_BUFFER)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
            listener.bind(_CATCH_ALL)
            listener.listen(4096)
            dns.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER)
            dns.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
            dns.bind(("", 53))
            programs.run("nft", "--file", "-", input=_FIREWALL)
        return Taps(asked, refused, listener.fileno(), dns.fileno())

    def socket_for(self, link: Link) -> socket.socket:
        with self._inside():
            made = socket.socket(socket.AF_INET, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        try:
            # Whatever addresses a neighbour claims, this socket hears only from this link.
            made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.interface.encode())
        except OSError:
            made.close()
            raise
        return made

    def close(self, in_use: bool = False) -> None:
        """Removes the namespace too, unless it is `in_use`."""
        os.close(self._namespace)
        os.close(self._host_namespace)
        if not in_use:
            namespaces.unmount(self._path)
            self._path.unlink()

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        namespaces.enter_network(self._namespace)
        try:
            yield
        finally:
            namespaces.enter_network(self._host_namespace)


def is_guest_address(address: IPv4Address) -> bool:
    return address in _ADDRESSES


def _is_namespace(path: Path) -> bool:
    return path.exists() and path.stat().st_dev == os.stat(_OWN_NAMESPACE).st_dev


def _create(path: Path) -> None:
    namespaces.unshare(namespaces.NETWORK)
    for name, value in _SETTINGS.items():
        Path("/proc/sys/net", name).write_text(str(value))
    _disable_ipv6()
    path.touch()
    namespaces.mount(_OWN_NAMESPACE, path, flags=namespaces.BIND)


def _open_tap(name: str, undo: contextlib.ExitStack) -> int:
    undo.callback(os.close, fd := os.open("/dev/net/tun", os.O_RDWR))
    fcntl.ioctl(fd, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADER))
    # What is written to it has a guest's address.
    Path(f"/proc/sys/net/ipv4/conf/{name}/rp_filter").write_text("2")
    return fd


def _disable_ipv6() -> None:
    if _NO_IPV6.exists():
        _NO_IPV6.write_text("1")


def _configure(interface: str, addresses: Iterable[str], peer: str, peer_mac: str) -> str:
    # A permanent neighbour saves a round of ARP, and does not count against the host's limit on them.
    return "".join(f"address add {address}/32 dev {interface}\n" for address in addresses) + (
        f"link set {interface} up\n"
        f"route replace {peer}/32 dev {interface}\n"
        f"neighbour add {peer} lladdr {peer_mac} dev {interface} nud permanent\n"
    )
