"""Connections between the daemon and the guest's loopback. Those last through a snapshot, as a line does."""

import contextlib
import errno
import os
import socket
import struct
import threading
from collections.abc import Callable
from functools import partial
from itertools import count

from . import clock
from .accounts import start_uncounted
from .connection import Connection, Disconnected
from .framing import BEAT_SECONDS, Kind, frame, json_frame
from .reactor import Reactor
from .refusal import Refusal

MAX_TUNNELS = 64
MAX_WAITING = 1024
_LOOPBACKS = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
_PIECE = 128 << 10
_CONNECT_SECONDS, _ABANDONED_SECONDS = 20, 150


def dial(port: int, own_address: str) -> socket.socket:
    for address in (*_LOOPBACKS.values(), own_address):
        with contextlib.suppress(OSError):
            peer = socket.create_connection((address, port), _CONNECT_SECONDS)
            peer.settimeout(None)
            return peer
    raise Refusal("conflict", f"Nothing in the sandbox takes connections on port {port}.")


class Relay:
    """Each end sends DATA frames and then an END. The agent's first frame is a BEAT, and its last a RESULT."""

    def __init__(self, connection: Connection, peer: socket.socket, release: Callable[[], None]) -> None:
        self._connection, self._peer, self._release = connection, peer, release
        self._delivered, self._sent = threading.Event(), threading.Event()
        self._whole = False

    def start(self) -> None:
        self._connection.send(frame(Kind.BEAT))
        start_uncounted(self._inward, self._outward)

    def _inward(self) -> None:
        peer = self._peer
        try:
            with contextlib.suppress(OSError):
                peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for data in self._connection.body():
                    peer.sendall(data)
                self._whole = True
                peer.shutdown(socket.SHUT_WR)
            self._delivered.set()
            while True:  # Until the daemon hangs up.
                self._connection.receive()
        except Disconnected:
            self._delivered.set()
        with contextlib.suppress(OSError):
            if not self._whole:
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            peer.shutdown(socket.SHUT_RD)
        self._sent.wait()
        peer.close()
        self._release()

    def _outward(self) -> None:
        with contextlib.suppress(Disconnected):
            try:
                while data := self._peer.recv(_PIECE):
                    self._connection.send(frame(Kind.DATA, data))
                self._connection.send(frame(Kind.END))
                self._delivered.wait()
                self._connection.send(json_frame(Kind.RESULT, None))
            except OSError:
                self._connection.send(json_frame(Kind.ERROR, {"code": "conflict", "message": "It was reset."}))
        self._sent.set()


class _Tunnel:
    def __init__(self, port: int, expire: Callable[[], None]) -> None:
        self.port, self.expire = port, expire
        self.listeners: list[int] = []
        self.passed, self.passed_at = 0, 0.0
        self.waiting: dict[int, socket.socket] = {}


class Tunnels:
    """Listeners whose connections wait until a client comes for them."""

    def __init__(self, reactor: Reactor) -> None:
        self._reactor, self._arrived = reactor, threading.Condition(reactor.lock)
        self._open: dict[str, _Tunnel] = {}
        self._numbers = count(1)

    def open(self, id: str, port: int, replace: bool) -> None:
        """It may `replace` an earlier one, whose client may have crashed."""
        with self._arrived:
            if id in self._open:
                return
            for other in [other for other, tunnel in self._open.items() if replace and tunnel.port == port]:
                self.close(other)
            if len(self._open) >= MAX_TUNNELS:
                raise Refusal("conflict", f"The sandbox already has {MAX_TUNNELS} tunnels; close one.")
            tunnel = self._open[id] = _Tunnel(port, partial(self.close, id))
            for family, address in _LOOPBACKS.items():
                try:
                    listener = socket.create_server((address, port), family=family, backlog=MAX_WAITING)
                except OSError as error:
                    if family == socket.AF_INET or error.errno == errno.EADDRINUSE:
                        self.close(id)
                        raise Refusal("conflict", f"Port {port} is in use in the sandbox.") from None
                    continue
                listener.setblocking(False)
                tunnel.listeners.append(fd := listener.detach())
                self._reactor.watch(fd, partial(self._accept, tunnel, fd))
            self._reactor.schedule(tunnel.expire, _ABANDONED_SECONDS)

    def poll(self, id: str, cursor: int) -> list[int]:
        """The connections after number `cursor` that are waiting, after a wait for the first."""
        with self._arrived:
            tunnel = self._find(id)
            self._reactor.schedule(tunnel.expire, _ABANDONED_SECONDS)
            for number in [number for number in tunnel.waiting if number <= tunnel.passed]:
                if tunnel.passed_at < clock.now() - _CONNECT_SECONDS:  # Its client could not take it.
                    tunnel.waiting.pop(number).close()
            if min(tunnel.waiting, default=cursor + 1) > tunnel.passed:
                tunnel.passed, tunnel.passed_at = cursor, clock.now()
            self._arrived.wait_for(
                lambda: max(tunnel.waiting, default=0) > cursor or id not in self._open, BEAT_SECONDS
            )
            return [number for number in self._find(id).waiting if number > cursor]

    def take(self, id: str, number: int) -> socket.socket:
        with self._arrived:
            if not (peer := self._find(id).waiting.pop(number, None)):
                raise Refusal("not_found", f"Connection {number} is not waiting.")
        return peer

    def close(self, id: str) -> None:
        with self._arrived:
            if tunnel := self._open.pop(id, None):
                self._reactor.cancel(tunnel.expire)
                for fd in tunnel.listeners:
                    self._reactor.close(fd)
                for peer in tunnel.waiting.values():
                    peer.close()
                self._arrived.notify_all()

    def close_all(self) -> None:
        for id in list(self._open):
            self.close(id)

    def _find(self, id: str) -> _Tunnel:
        if id not in self._open:
            raise Refusal("not_found", f"Tunnel {id!r} is closed.")
        return self._open[id]

    def _accept(self, tunnel: _Tunnel, fd: int) -> None:
        with socket.socket(fileno=os.dup(fd)) as listener, contextlib.suppress(OSError):
            tunnel.waiting[next(self._numbers)] = listener.accept()[0]
        if len(tunnel.waiting) > MAX_WAITING:
            tunnel.waiting.pop(next(iter(tunnel.waiting))).close()
        self._arrived.notify_all()
