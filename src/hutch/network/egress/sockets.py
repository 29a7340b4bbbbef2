"""The sockets at both ends of a guest's connection."""

import asyncio
import contextlib
import select
import socket
from collections.abc import AsyncIterator
from contextvars import ContextVar

from ...wire import SocketWire, Wire

_SILENCE_SECONDS, _PROBE_SECONDS = 30, 10
# The more connections a guest has, the smaller their buffers: they take the host's memory, not the guest's.
_BUFFERS = {128: 32 << 10, 16: 256 << 10}
_buffer: ContextVar[int | None] = ContextVar("buffer", default=None)


def share_memory_among(connections: int) -> None:
    """For the sockets that this task opens from now on."""
    _buffer.set(next((size for many, size in _BUFFERS.items() if connections > many), None))


def wire_on(peer: socket.socket) -> SocketWire:
    peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _SILENCE_SECONDS)
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, _PROBE_SECONDS)
    return SocketWire(peer, _buffer.get())


@contextlib.asynccontextmanager
async def wire_to_guest(peer: socket.socket) -> AsyncIterator[Wire]:
    """If the guest's end goes after all that it sent was passed on, this task is cancelled: no read would notice."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    timer: asyncio.TimerHandle

    def check() -> None:
        nonlocal timer
        (watch := select.poll()).register(peer, 0)
        if task and wire.exhausted and any(events & select.POLLERR for _, events in watch.poll(0)):
            task.cancel()
        timer = loop.call_later(_SILENCE_SECONDS, check)

    async with wire_on(peer) as wire:
        timer = loop.call_later(_SILENCE_SECONDS, check)
        try:
            yield wire
        finally:
            timer.cancel()
