"""A host, its LAN and an internet, in two network namespaces with no route out. Every server in them is ours."""

import asyncio
import contextlib
import os
import socket
import subprocess
import tempfile
import threading
from ipaddress import ip_address
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from hutch.host import namespaces
from hutch.network.authority import Authority, certificate_of, new_authority

from .daemon import eventually
from .site import Site

HOST, HOST_ON_LAN, HOST_V6 = "11.0.0.1", "10.9.0.1", "2a00:9::1"
WEB, OTHER_WEB, WEB_V6 = "11.0.0.10", "11.0.0.11", "2a00:8::10"
LAN, LAN_V6, NEIGHBOUR_V6 = "10.9.0.10", "fd00:9::10", "2a00:9::10"
ECHO_PORT = 7
# Any other name under example.com or example.org is at WEB.
NAMES = {
    "other.example.net": [OTHER_WEB],
    "six.example.net": [WEB_V6],
    "lan.example.net": [LAN],
    "lan6.example.net": [LAN_V6],
    "neighbour6.example.net": [NEIGHBOUR_V6],
    "mapped.example.net": [f"::ffff:{LAN}"],
    "both.example.net": [LAN, OTHER_WEB],
    "host.example.net": [HOST],
    "host6.example.net": [HOST_V6],
    "loopback.example.net": ["127.0.0.1"],
    "loopback6.example.net": ["::1"],
}
_OWN = "/proc/thread-self/ns/net"


class World:
    """`lookups` are the names that its resolver was asked, and `arrivals` the addresses that were connected to."""

    def __init__(self):
        self.lookups, self.arrivals, self.names = [], [], dict(NAMES)
        self._undo = contextlib.ExitStack()
        self.directory = Path(self._undo.enter_context(tempfile.TemporaryDirectory(dir="/var/tmp")))
        self.directory.chmod(0o755)
        self._original = self._keep_open(_OWN)
        self._namespaces = {side: self._new_namespace() for side in ("host", "outside")}
        self._lay_cable()
        pem = new_authority()
        self.authority, self.ca_file = Authority(pem), self.directory / "ca.pem"
        self.ca_file.write_text(certificate_of(pem))
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        self.site = Site(self.directory / "www", self.authority)
        self.call(self._serve())

    def settings(self, trusted=True):
        return f'[network]\nresolvers = ["{LAN}"]\n' + f'ca_files = ["{self.ca_file}"]\n' * trusted

    def prefix(self, side):
        """What makes a command run there."""
        return ["nsenter", f"--net=/proc/{os.getpid()}/fd/{self._namespaces[side]}"]

    def run(self, side, *command, **options):
        return subprocess.run([*self.prefix(side), *command], check=True, text=True, **options)

    @contextlib.contextmanager
    def inside(self, side):
        """Sockets that this thread makes meanwhile belong there."""
        namespaces.enter_network(self._namespaces[side])
        try:
            yield
        finally:
            namespaces.enter_network(self._original)

    def listen(self, side, port):
        with self.inside(side):
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024)

    def await_port(self, side, address, port):
        def listening():
            with self.inside(side), socket.socket() as probe:
                return probe.connect_ex((address, port)) == 0

        eventually(listening, 60)

    def call(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(60)

    def close(self):
        self.call(self._stop())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        self._undo.close()

    def _keep_open(self, path):
        self._undo.callback(os.close, fd := os.open(path, os.O_RDONLY))
        return fd

    def _new_namespace(self):
        namespaces.unshare(namespaces.NETWORK)
        try:
            return self._keep_open(_OWN)
        finally:
            namespaces.enter_network(self._original)

    def _lay_cable(self):
        outside = self.prefix("outside")[1].removeprefix("--net=")
        self.run("host", "ip", "link", "add", "wan", "type", "veth", "peer", "name", "wan", "netns", outside)
        addresses = {
            "host": [HOST, HOST_ON_LAN, HOST_V6, "fd00:9::1"],
            "outside": [WEB, OTHER_WEB, WEB_V6, LAN, LAN_V6, NEIGHBOUR_V6],
        }
        for side, own in addresses.items():
            commands = [f"address add {a}/{'64 nodad' if ':' in a else 24} dev wan" for a in own]
            self.run(side, "ip", "-batch", "-", input="\n".join([*commands, "link set wan up", "link set lo up", ""]))
        self.run("host", "ip", "route", "add", "2a00:8::/32", "dev", "wan")

    async def _serve(self):
        with self.inside("outside"):
            resolver = socket.socket(type=socket.SOCK_DGRAM)
        self._undo.enter_context(resolver).bind((LAN, 53))
        self.loop.add_reader(resolver, self._answer, resolver)
        self._echoes = [
            await asyncio.start_server(self._echo, sock=self.listen(s, ECHO_PORT)) for s in self._namespaces
        ]
        await self.site.start(lambda port: self.listen("outside", port))

    async def _stop(self):
        for server in self._echoes:
            server.close()
        await self.site.stop()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _echo(self, reader, writer):
        """It says `bye` after the client's end, so that a half-close shows."""
        self.arrivals.append(writer.get_extra_info("sockname")[0].removeprefix("::ffff:"))
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
            writer.write(b"bye")

    def _answer(self, resolver):
        packet, client = resolver.recvfrom(2048)
        reply = dns.message.make_response(dns.message.from_wire(packet), recursion_available=True)
        (question,) = reply.question
        self.lookups.append(name := question.name.to_text(omit_final_dot=True))
        found = self.names.get(name, [WEB] if name.endswith(("example.com", "example.org")) else None)
        version = {dns.rdatatype.A: 4, dns.rdatatype.AAAA: 6}.get(question.rdtype)
        if found is None:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        elif addresses := [address for address in found if ip_address(address).version == version]:
            reply.answer.append(dns.rrset.from_text_list(question.name, 0, "IN", question.rdtype, addresses))
        resolver.sendto(reply.to_wire(), client)
