"""One thread that waits for readable descriptors and timers, and sleeps without waking when there are none."""

import os
import select
import sys
import threading
from collections.abc import Callable

from . import clock


class Reactor:
    """Callbacks run on the reactor's thread, holding `lock`. Callers of the other methods must hold it too."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._epoll = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._timers: dict[Callable[[], object], float] = {}
        self._waking_at = 0.0
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC)
        self.watch(self._wakeup, lambda: os.eventfd_read(self._wakeup))

    def watch(self, fd: int, callback: Callable[[], object]) -> None:
        self._readers[fd] = callback
        self._epoll.register(fd, select.EPOLLIN)

    def close(self, fd: int) -> None:
        del self._readers[fd]
        self._epoll.unregister(fd)
        os.close(fd)

    def schedule(self, callback: Callable[[], object], seconds: float) -> None:
        """Replaces any earlier schedule of the same callback."""
        self._timers[callback] = due = clock.now() + seconds
        if due < self._waking_at:
            self._waking_at = due
            os.eventfd_write(self._wakeup, 1)

    def cancel(self, callback: Callable[[], object]) -> None:
        self._timers.pop(callback, None)

    def start_clock(self) -> None:
        clock.start()
        os.eventfd_write(self._wakeup, 1)

    def run(self) -> None:
        while True:
            with self.lock:
                now = clock.now()
                for callback in [c for c, due in self._timers.items() if due <= now]:
                    self.cancel(callback)
                    _attempt(callback)
                # epoll takes no timeout over 24 days.
                self._waking_at = min([now + 86400, *self._timers.values()])
            for fd, _ in self._epoll.poll(max(self._waking_at - now, 0)):
                with self.lock:
                    if reader := self._readers.get(fd):
                        _attempt(reader)


def _attempt(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception as error:  # One fault must not stop the output of every process.
        sys.excepthook(type(error), error, error.__traceback__)
