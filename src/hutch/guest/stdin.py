"""A command's standard input. Writers say where their data starts, so that a retry repeats none of it."""

import os
import select
import threading
import time

from .framing import BEAT_SECONDS

_MAX_WRITERS = 4096
_END_OF_FILE = b"\x04"


class Stdin:
    def __init__(self, fd: int | None, terminal: bool) -> None:
        self._fd, self._terminal = fd, terminal
        self._writing = threading.Lock()
        self._writers: dict[str, tuple[int, bool]] = {}  # How far each has got, and whether it has closed.
        self._in_line = False
        self._abandoned = False

    def write(self, writer: str, offset: int, data: bytes, close: bool) -> dict[str, object]:
        """Gives up after a while on a process that is not reading; the reply says how far the writer has got."""
        deadline = time.monotonic() + BEAT_SECONDS
        if self._writing.acquire(timeout=BEAT_SECONDS):
            try:
                done, closed = self._writers.pop(writer, (offset, False))
                rest = memoryview(data)[max(done - offset, 0) :]
                written = self._write(rest, deadline)
                if close and not closed and written == len(rest):
                    closed = self._end(deadline)
                self._writers[writer] = max(done, offset) + written, closed
                if len(self._writers) > _MAX_WRITERS:
                    del self._writers[next(iter(self._writers))]
            finally:
                self._writing.release()
                if self._abandoned:
                    self.abandon()
        return {"offset": max(self._writers.get(writer, (0, False))[0], offset), "closed": self._fd is None}

    def abandon(self) -> None:
        """The command has ended. A writer that is busy closes the descriptor instead, as it leaves."""
        self._abandoned = True
        if self._writing.acquire(blocking=False):
            self._close()
            self._writing.release()

    def _write(self, data: memoryview, deadline: float) -> int:
        written = 0
        while written < len(data) and self._fd is not None and not self._abandoned:
            try:
                written += os.write(self._fd, data[written:])
                self._in_line = data[written - 1] not in b"\n\r" + _END_OF_FILE
            except BlockingIOError:
                if time.monotonic() > deadline:
                    break
                writable = select.poll()
                writable.register(self._fd, select.POLLOUT)
                writable.poll(200)  # Short, to notice an exit while a child of the command holds the pipe.
            except OSError:
                self._close()
        return written

    def _end(self, deadline: float) -> bool:
        if not self._terminal:
            self._close()
            return True
        # In the middle of a line, the first Ctrl-D only sends the line.
        keys = _END_OF_FILE * (1 + self._in_line)
        return self._write(memoryview(keys), deadline) == len(keys)

    def _close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
