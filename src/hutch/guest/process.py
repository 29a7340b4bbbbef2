"""One command: its streams, its time limit and how it ended."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from functools import partial

from . import clock
from .family import Family, is_runnable, send_signal
from .framing import BEAT_SECONDS, Kind, frame, json_frame, output_frame
from .output import Output
from .reactor import Reactor
from .refusal import Refusal
from .spawn import Child, Command, set_terminal_size
from .stdin import Stdin

_READ_SIZE = 1 << 16
_LARGEST_PIPE = 1 << 20
_HANGUP_SECONDS = 3.0
_SPAWN_SECONDS = 20.0
_DRAIN_SECONDS, _DRAIN_CHECK_SECONDS, _QUIET_CHECKS = 0.5, 0.01, 3


class Process:
    """Its state is guarded by the reactor's lock."""

    def __init__(self, id: str, command: Command, family: Family, output: Output, reactor: Reactor) -> None:
        self.id, self.label, self.terminal, self.output = id, command.label, bool(command.terminal), output
        self.command: Command | None = command  # While it runs.
        self.child = Child()
        self.stdin = Stdin(None, self.terminal)
        self.family: Family | None = family
        self.viewers: set[str] = set()
        self.oom_killed = False
        self._reactor = reactor
        self._changed = threading.Condition(reactor.lock)
        self._started_at = time.time()
        self._ended_at: float | None = None
        self._status: int | None = None  # Negative for a signal.
        self._timed_out = False
        self._killers = 0
        self._drain_until = 0.0
        self._quiet_checks = 0

    @property
    def finished(self) -> bool:
        """A killed command finishes only when its whole family has gone and its ports are free."""
        return self._status is not None and not self._killers and not self._drain_until

    def describe(self) -> dict[str, object]:
        status = self._status if self.finished else None
        return {
            "id": self.id,
            "command": self.label,
            "pid": self.child.pid,
            "pty": self.terminal,
            "started_at": self._started_at,
            "ended_at": self._ended_at if self.finished else None,
            "exit_code": 128 - status if status and status < 0 else status,
            "signal": -status if status and status < 0 else None,
            "timed_out": self._timed_out,
            "oom_killed": self.oom_killed,
            "output_size": self.output.end,
        }

    def limit_time(self, user: str, timeout: float | None) -> None:
        if user != "root":  # Who could stop it before it has run its program.
            self._reactor.schedule(self._kill_in_background, _SPAWN_SECONDS)
        if timeout is not None:
            self._reactor.schedule(self._time_out, timeout)

    def started(self, child: Child) -> None:
        self._reactor.cancel(self._kill_in_background)
        self.child, self.stdin = child, Stdin(child.stdin, self.terminal)
        for fd in child.outputs:
            self._reactor.watch(fd, partial(self._read, fd))
        if self._timed_out:  # Perhaps before there was anything to kill.
            self._kill_in_background()

    def complain(self, message: str) -> None:
        self.output.append(Kind.STDOUT if self.terminal else Kind.STDERR, os.fsencode(message))

    def exited(self, status: int) -> None:
        # Never wait for the pipes to close: a background child may keep them open for ever.
        self._read_what_is_there()
        self._status, self._ended_at, self.command = status, time.time(), None
        self.oom_killed |= bool(self.family and self.family.ran_out_of_memory())
        self._reactor.cancel(self._time_out)
        self._reactor.cancel(self._kill_in_background)
        if self.child.outputs:
            self._drain_until = clock.now() + _DRAIN_SECONDS
            self._drain()
        self._changed.notify_all()
        self.stdin.abandon()

    def wait(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.finished, seconds)

    def follow(self, offset: int, follow: bool) -> Iterator[bytes]:
        """Frames of output from `offset`, then a RESULT: at the command's end, or at once if not `follow`."""
        if offset > self.output.end:
            raise Refusal("invalid", f"Offset {offset} is past the end of the output ({self.output.end}).")
        result: bytes | None = None
        end = 0
        while True:
            with self._changed:
                if follow and not result:
                    self._changed.wait_for(partial(self._has_news, offset), BEAT_SECONDS)
                if not result:
                    end = self.output.end
                    if self.finished or not follow:
                        result = json_frame(Kind.RESULT, self.describe())
                pieces = [piece for piece in self.output.read(offset) if piece[0] < end]
            if not pieces and offset < end:
                pieces = [(end, Kind.STDOUT, b"")]  # The rest was dropped: the jump in offset says so.
            if pieces:
                offset = pieces[-1][0] + len(pieces[-1][2])
            frames = [output_frame(kind, start, data) for start, kind, data in pieces]
            if result and offset >= end:
                yield b"".join([*frames, result])
                self.output.delivered = self.finished
                return
            yield b"".join(frames) or frame(Kind.BEAT)

    def resize(self, rows: int, columns: int) -> None:
        if not self.terminal:
            raise Refusal("conflict", f"Process {self.id} has no terminal; start it with pty=True.")
        with self._changed:
            for master in self.child.outputs:
                set_terminal_size(master, rows, columns)
                # gVisor neither sends SIGWINCH nor tells the master which job is in the foreground.
                send_signal(self._session(), signal.SIGWINCH)

    def signal(self, number: int) -> None:
        """Signals the whole family. After SIGKILL, returns once it has gone."""
        with self._changed:
            if not (family := self.family):
                return
            if number != signal.SIGKILL:
                family.signal(number)
                return
            self._killers += 1
        self._kill(family)

    def terminate(self, grace: float) -> None:
        """SIGTERM to the whole family, and SIGKILL to what is left of it after `grace`."""
        self.signal(signal.SIGTERM)
        self.signal(signal.SIGCONT)
        deadline, pause = clock.now() + grace, 0.001
        while (family := self.family) and family.members() and clock.now() < deadline:
            time.sleep(pause := min(pause * 2, 0.05))
        self.signal(signal.SIGKILL)

    def set_timeout(self, seconds: float) -> None:
        with self._changed:
            if self._status is None:
                self._reactor.schedule(self._time_out, seconds)

    def viewer_joined(self, viewer: str | None) -> None:
        if viewer and self.terminal:
            self.viewers.add(viewer)

    def viewer_left(self, viewer: str, detached: bool) -> None:
        """Hangs the terminal up if its last viewer went without detaching."""
        with self._changed:
            last = self.viewers == {viewer}
            self.viewers.discard(viewer)
            if last and not detached and self._status is None:
                session = self._session()
                send_signal(session, signal.SIGHUP)
                send_signal(session, signal.SIGCONT)
                self._reactor.schedule(self._kill_in_background, _HANGUP_SECONDS)

    def _drain(self) -> None:
        """Lets children that are still at work, such as the tee of `exec > >(tee log)`, finish the output."""
        members = self.family.members() if self.family and self.child.outputs else []
        self._quiet_checks = 0 if any(map(is_runnable, members)) else self._quiet_checks + 1
        if members and self._quiet_checks < _QUIET_CHECKS and clock.now() < self._drain_until:
            self._reactor.schedule(self._drain, _DRAIN_CHECK_SECONDS)
        else:
            self._read_what_is_there()
            self._drain_until = 0.0
            self._changed.notify_all()

    def _read_what_is_there(self) -> None:
        for fd in list(self.child.outputs):
            budget = _LARGEST_PIPE
            while budget > 0 and (size := self._read(fd)):
                budget -= size

    def _has_news(self, offset: int) -> bool:
        return self.finished or self.output.end > offset

    def _session(self) -> list[int]:
        session = []
        for pid in self.family.members() if self.family else []:
            with contextlib.suppress(ProcessLookupError):
                if os.getsid(pid) == self.child.pid:
                    session.append(pid)
        return session

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, _READ_SIZE)
        except BlockingIOError:
            return 0
        except OSError:  # A terminal's way of saying that the other end is closed.
            data = b""
        if data:
            self.output.append(self.child.outputs[fd], data)
            self._changed.notify_all()
        else:
            self.close_output(fd)
        return len(data)

    def close_output(self, fd: int) -> None:
        del self.child.outputs[fd]
        self._reactor.close(fd)

    def _time_out(self) -> None:
        self._timed_out = True
        self._kill_in_background()

    def _kill_in_background(self) -> None:
        if self.family:
            threading.Thread(target=self._kill, args=[self.family], daemon=True).start()
            self._killers += 1

    def _kill(self, family: Family) -> None:
        try:
            family.kill()
        finally:
            with self._changed:
                self._killers -= 1
                self._changed.notify_all()
