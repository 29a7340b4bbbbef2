"""The table of commands: starts each id once, reaps children, and forgets the oldest finished ones."""

import os
import threading
from itertools import count

from .family import Family
from .output import Output, Spool
from .process import Process
from .reactor import Reactor
from .refusal import Refusal
from .spawn import CannotExecute, spawn

MAX_RUNNING = 1000
KEPT_FINISHED = 1000
KEPT_IDS = 50_000
_LABEL_LENGTH = 200


class Processes:
    def __init__(self, reactor: Reactor, spool: Spool) -> None:
        self.env: dict[str, str] = {}
        self._reactor, self._spool = reactor, spool
        self._lock = reactor.lock
        self._known: dict[str, Process] = {}
        self._running: dict[int, Process] = {}
        self._lingering: list[Process] = []  # Ended, but their families may live on.
        self._finished: list[Process] = []
        self._forgotten: dict[int, None] = {}
        self._idle_families: list[Family] = []
        self._family_numbers = count()
        self._spawned = threading.Event()

    def all(self) -> list[Process]:
        with self._lock:
            return list(self._known.values())

    def get(self, id: str) -> Process:
        """`id` may be a unique prefix."""
        if process := self._known.get(id):
            return process
        matches = [process for process in self.all() if process.id.startswith(id)]
        if len(matches) > 1:
            raise Refusal("conflict", f"More than one process id starts with {id!r}; give more of it.")
        if not matches:
            raise Refusal("not_found", f"The sandbox has no process {id!r}.")
        return matches[0]

    def start(
        self,
        id: str,
        command: str | list[str] | None,
        cwd: str | None,
        env: dict[str, str],
        user: str | None,
        stdin: bool,
        terminal: list[int] | None,
        timeout: float | None,
    ) -> Process:
        """Returns the existing process if `id` was started before."""
        label = (" ".join(command) if isinstance(command, list) else command or "(shell)")[:_LABEL_LENGTH]
        # Held throughout, so that the child is in the table before it can be reaped.
        with self._lock:
            if process := self._known.get(id):
                if process.label != label:
                    raise Refusal("conflict", f"Process id {id!r} belongs to another command.")
                return process
            if hash(id) in self._forgotten:
                raise Refusal("conflict", f"Process {id!r} has already run, and its result is no longer kept.")
            if len(self._running) >= MAX_RUNNING:
                raise Refusal("conflict", f"The sandbox is already running {MAX_RUNNING} commands.")
            process = Process(id, label, bool(terminal), Output(self._spool), self._reactor)
            if not self._idle_families:
                self._idle_families.append(Family(next(self._family_numbers)))
            self._idle_families[-1].enter()
            try:
                child = spawn(command, cwd, self.env | env, user, stdin, terminal)
            except CannotExecute as reason:
                process.never_started(reason)
                self._finished.append(process)
            else:
                process.started(child, self._idle_families.pop(), timeout)
                self._running[child.pid] = process
                self._spawned.set()
            self._known[id] = process
            self._tidy()  # Here it overlaps with the program's own start-up.
            return process

    def idle(self) -> bool:
        """Whether the agent is the only process. Every other is its descendant, since it adopts orphans."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return True
        return False

    def forget_all(self) -> None:
        """Drops the commands that checked the sandbox before it had an owner."""
        with self._lock:
            self._known.clear()

    def reap(self) -> None:
        while True:
            self._spawned.clear()
            try:
                pid, status = os.wait()
            except ChildProcessError:
                self._spawned.wait()
                continue
            with self._lock:
                if process := self._running.pop(pid, None):
                    process.exited(os.waitstatus_to_exitcode(status))
                    self._lingering.append(process)

    def _tidy(self) -> None:
        for process in list(self._lingering):
            if process.finished and process.family and not process.family.members():
                self._idle_families.append(process.family)
                process.family = None
                self._lingering.remove(process)
                self._finished.append(process)
        while len(self._finished) > KEPT_FINISHED:
            # Prefer a result that somebody has collected.
            process = next((p for p in self._finished[:-100] if p.output.delivered), self._finished[0])
            self._finished.remove(process)
            self._known.pop(process.id, None)
            for fd in list(process.child.outputs):
                process.close_output(fd)
            self._spool.release(process.output)
            self._forgotten[hash(process.id)] = None
        if len(self._forgotten) > KEPT_IDS:
            self._forgotten = dict.fromkeys(list(self._forgotten)[KEPT_IDS // 10 :])
