"""Where one machine's agent is reached."""

import socket
from collections.abc import Callable
from typing import Protocol

from ..guest.framing import Kind, json_frame
from .line import Line

_KEPT_IDLE = 4


class Usage(Protocol):
    def begin(self) -> None: ...

    def end(self, timed_out: bool = False) -> None: ...


class Port:
    """`usage` is told of each line that is taken and given back."""

    def __init__(self, make_socket: Callable[[], socket.socket], address: str, key: str) -> None:
        self.key = key
        self.usage: Usage | None = None
        self._make_socket, self._address = make_socket, address
        self._idle: list[Line] = []
        self._taken: set[Line] = set()
        self._closed = False

    def take(self, line: Line | None = None) -> Line:
        """The given line, or an idle one, or a new one that has yet to connect."""
        while self._idle and self._idle[-1].has_news:
            self._idle.pop().abort()
        line = line or (self._idle.pop() if self._idle else Line())
        self._taken.add(line)
        if self.usage:
            self.usage.begin()
        return line

    async def connect(self, line: Line, seconds: float) -> None:
        await line.connect(self._make_socket(), self._address, seconds)

    def request(self, call: str, arguments: dict[str, object]) -> bytes:
        return json_frame(Kind.REQUEST, {"key": self.key, "call": call, "arguments": arguments})

    def give_back(self, line: Line, *, reusable: bool = False, timed_out: bool = False) -> None:
        """Does nothing with a line that it has not lent."""
        if line not in self._taken:
            return
        self._taken.remove(line)
        if reusable:
            self._idle.append(line)
            self.hang_up(keep=0 if self._closed else _KEPT_IDLE)
        if self.usage:
            self.usage.end(timed_out)

    def hang_up(self, keep: int = 0) -> None:
        """Closes idle lines."""
        while len(self._idle) > keep:
            self._idle.pop().abort()

    def close(self) -> None:
        self._closed = True
        self.hang_up()
