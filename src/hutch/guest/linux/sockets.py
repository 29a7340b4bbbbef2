"""Ends the connections that a restored guest believes it has, on which a program might wait for ever."""

import contextlib
import socket
import struct
from collections.abc import Iterator

from ..framing import AGENT_PORT

_SOCK_DIAG, _LIST, _DESTROY, _DONE = 4, 20, 21, 3
_REQUEST, _DUMP = 1, 0x300
_LISTENING = 10
_HEADER = struct.Struct("=IHH8x")
# Family, protocol, states, and then what names a socket: its ports, addresses, interface and cookie.
_QUESTION = struct.Struct("=BB2xI48s")
_NAME_AT, _NAME = _HEADER.size + 4, struct.Struct("!HH16s16s12x")
_MAPPED = bytes(10) + b"\xff\xff"


def end_those_to_the_outside(hub: str) -> None:
    """But for the daemon's with the agent."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        for family in (socket.AF_INET, socket.AF_INET6):
            for name in list(_connections(kernel, family)):
                port, _, ours, theirs = _NAME.unpack(name)
                if family == socket.AF_INET6:
                    if not theirs.startswith(_MAPPED):
                        continue
                    ours, theirs = ours[12:], theirs[12:]
                inside = theirs[0] == 127 or theirs[:4] == ours[:4]
                if not inside and (port, theirs[:4]) != (AGENT_PORT, socket.inet_aton(hub)):
                    # On a socket of its own, where nobody need read that the connection had already gone.
                    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as order:
                        _ask(order, _DESTROY, _REQUEST, family, name)


def _connections(kernel: socket.socket, family: int) -> Iterator[bytes]:
    _ask(kernel, _LIST, _REQUEST | _DUMP, family, b"")
    with contextlib.suppress(OSError):
        while replies := kernel.recv(1 << 16):
            at = 0
            while at < len(replies):
                length, kind, _ = _HEADER.unpack_from(replies, at)
                if kind <= _DONE:
                    return
                yield replies[at + _NAME_AT : at + _NAME_AT + _NAME.size]
                at += length + -length % 4


def _ask(kernel: socket.socket, kind: int, flags: int, family: int, name: bytes) -> None:
    question = _QUESTION.pack(family, socket.IPPROTO_TCP, 0xFFF & ~(1 << _LISTENING), name)
    kernel.send(_HEADER.pack(_HEADER.size + len(question), kind, flags) + question)
