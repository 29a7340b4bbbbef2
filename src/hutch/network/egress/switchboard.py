"""Takes what guests send to the hub, and hands each opening packet and each query to whatever deals with it."""

import asyncio
import contextlib
import os
import socket
import struct
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from ipaddress import IPv4Address

from ...wire import Wire
from ..hub import HUB_ADDRESS, IP_PKTINFO, QUEUE_LENGTH, Taps
from ..orders import BUCKET_PORT, Secret
from . import lookups
from .buckets import BucketRelay
from .flow import Flow
from .guest import MAX_TASKS, Guest, PacedWire
from .outside import Outside
from .policy import Refused
from .sockets import share_memory_among, wire_to_guest

Ends = tuple[tuple[str, int], tuple[str, int]]
_DNS_PORT = 53
_HANDSHAKE_SECONDS = 10
_AT_ONCE = 64
_PROTOCOLS = {socket.IPPROTO_UDP: "UDP", socket.IPPROTO_ICMP: "ICMP"}


class Switchboard:
    outside: Outside

    def __init__(self, taps: Taps) -> None:
        self.guests: dict[str, Guest] = {}
        self.secrets: dict[str, Secret] = {}
        self._taps = taps
        self._listener, self._dns = socket.socket(fileno=taps.listener), socket.socket(fileno=taps.dns)
        self._opening: dict[Ends, asyncio.Future[socket.socket]] = {}
        # The first packet of each connection that has had no answer, and the task that is making it.
        self._unanswered: dict[Ends, tuple[bytes, asyncio.Task[None]]] = {}
        # A restored guest runs before its rules are known. What it sends waits for them.
        self._early: dict[str, deque[Callable[[Guest], None]]] = defaultdict(partial(deque, maxlen=MAX_TASKS))
        for fd, take in (
            (taps.asked, self._take_packet),
            (taps.listener, self._take_connection),
            (taps.dns, self._take_query),
        ):
            os.set_blocking(fd, False)
            asyncio.get_running_loop().add_reader(fd, _take_some, take)

    def plug_in(self, address: str, guest: Guest) -> None:
        self.guests[address] = guest
        for handle in self._early.pop(address, []):
            handle(guest)

    def end_connections(self, address: str) -> list[asyncio.Task[None]]:
        """Refuses those that are being made, and resets the rest once the tasks that this returns have ended."""
        _take_some(self._take_packet, QUEUE_LENGTH)
        for ends in [ends for ends in self._unanswered if ends[0][0] == address]:
            self._answer(ends, self._taps.refused)
        tasks = list(guest.connections) if (guest := self.guests.get(address)) else []
        for task in tasks:
            task.cancel()
        return tasks

    def unplug(self, address: str) -> Guest | None:
        self._early.pop(address, None)
        if guest := self.guests.pop(address, None):
            guest.close()
        return guest

    def _for_guest(self, address: str, handle: Callable[[Guest], None]) -> None:
        if guest := self.guests.get(address):
            handle(guest)
        else:
            self._early[address].append(handle)

    def _take_packet(self) -> None:
        packet = os.read(self._taps.asked, 2048)
        if len(packet) >= 20 and packet[0] >> 4 == 4:
            self._for_guest(socket.inet_ntoa(packet[12:16]), partial(self._judge, packet))

    def _judge(self, packet: bytes, guest: Guest) -> None:
        protocol, source, destination = packet[9], socket.inet_ntoa(packet[12:16]), IPv4Address(packet[16:20])
        source_port, port = struct.unpack("!HH", packet[4 * (packet[0] & 15) :][:4].ljust(4))
        if protocol != socket.IPPROTO_TCP:
            where = f"{guest.names.behind(destination) or destination}" + f":{port}" * (protocol == socket.IPPROTO_UDP)
            guest.refuse(f"{_PROTOCOLS.get(protocol, 'IP')} to {where}", "only TCP and DNS are carried")
            return self._inject(self._taps.refused, packet)
        if (ends := ((source, source_port), (str(destination), port))) in self._opening or ends in self._unanswered:
            return None
        flow = Flow(self.outside, guest, destination, port)
        own = port == _DNS_PORT or ends[1] == (HUB_ADDRESS, BUCKET_PORT)

        def check() -> None:
            try:
                flow.check()
            except Refused as refusal:
                guest.refuse(str(flow), refusal)
                raise

        try:
            task = guest.start(partial(self._carry, flow, own, ends), None if own else check)
            self._unanswered[ends] = packet, task
            guest.connections.add(task)
            task.add_done_callback(guest.connections.discard)
            task.add_done_callback(partial(self._refuse_if_unanswered, ends))
        except Refused as refusal:
            guest.refuse(str(flow), refusal)
            self._inject(self._taps.refused, packet)
        return None

    async def _carry(self, flow: Flow, own: bool, ends: Ends) -> None:
        arrival: asyncio.Future[socket.socket] = asyncio.get_running_loop().create_future()
        share_memory_among(flow.guest.busy_with)

        async def accept(undo: contextlib.AsyncExitStack) -> Wire:
            self._opening[ends] = arrival
            self._answer(ends, self._taps.asked)
            accepted = await asyncio.wait_for(arrival, _HANDSHAKE_SECONDS)
            return PacedWire(await undo.enter_async_context(wire_to_guest(accepted)), flow.guest)

        try:
            if not own:
                return await flow.run(accept)
            async with contextlib.AsyncExitStack() as undo:
                if flow.port == _DNS_PORT:
                    return await lookups.answer_over_tcp(self.outside, flow.guest, await accept(undo))
                return await BucketRelay(await accept(undo), self.outside, flow.guest).run()
        except Refused as refusal:
            flow.guest.refuse(str(flow), refusal)
        except OSError:
            pass  # The guest sees a reset, as it would with nothing in between.
        finally:
            if self._opening.get(ends) is arrival:
                del self._opening[ends]
        return None

    def _answer(self, ends: Ends, tap: int) -> None:
        self._inject(tap, self._unanswered.pop(ends)[0])

    def _refuse_if_unanswered(self, ends: Ends, task: asyncio.Task[None]) -> None:
        if ends in self._unanswered and self._unanswered[ends][1] is task:
            self._answer(ends, self._taps.refused)

    def _take_connection(self) -> None:
        accepted, peer = self._listener.accept()
        arrival = self._opening.pop((peer, accepted.getsockname()), None)
        arrival.set_result(accepted) if arrival and not arrival.done() else accepted.close()

    def _take_query(self) -> None:
        query, details, _, client = self._dns.recvmsg(2048, socket.CMSG_SPACE(12))
        # The reply comes from the address that was asked.
        source = [(socket.IPPROTO_IP, IP_PKTINFO, bytes(4) + details[0][2][8:] + bytes(4))]

        async def reply(guest: Guest) -> None:
            if answer := await lookups.answer(self.outside, guest, query, over_tcp=False):
                with contextlib.suppress(OSError):
                    self._dns.sendmsg([answer], source, 0, client)

        def start(guest: Guest) -> None:
            try:
                guest.start(partial(reply, guest))
            except Refused as refusal:
                guest.refuse("a lookup", refusal)

        self._for_guest(client[0], start)

    def _inject(self, tap: int, packet: bytes) -> None:
        with contextlib.suppress(OSError):
            os.write(tap, packet)


def _take_some(take: Callable[[], None], most: int = _AT_ONCE) -> None:
    with contextlib.suppress(OSError):  # Until there is no more.
        for _ in range(most):
            take()
