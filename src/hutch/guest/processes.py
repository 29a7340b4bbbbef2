"""The table of commands: starts each id once, reaps children, and forgets the oldest finished ones."""

import os
import signal
import threading
import time
from itertools import count

from .family import Family, send_signal
from .kernel import Kernel
from .output import Output, Spool
from .process import Process
from .reactor import Reactor
from .refusal import Refusal
from .spawn import CannotExecute, Child, Command, Defaults, spawn

MAX_RUNNING = 1000
KEPT_FINISHED = 1000
KEPT_IDS = 50_000
# No id that a client may choose starts with this.
REHEARSAL = "rehearsal."


class Processes:
    def __init__(self, reactor: Reactor, spool: Spool, kernel: Kernel) -> None:
        self.defaults = Defaults()
        # The agent is exempt from the kernel's limit on processes, so that a full sandbox can still be inspected.
        self.limit = MAX_RUNNING
        self._reactor, self._spool, self._kernel = reactor, spool, kernel
        self._lock = reactor.lock
        self._known: dict[str, Process] = {}
        # For each id that is being started, the children that were reaped meanwhile: its own may be one.
        self._starting: dict[str, dict[int, int]] = {}
        self._settled = threading.Condition(self._lock)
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

    def running(self) -> list[Process]:
        with self._lock:
            return list(self._running.values())

    def get(self, id: str, prefix: bool = False) -> Process:
        with self._lock:
            self._settled.wait_for(lambda: id not in self._starting)
            if process := self._known.get(id):
                return process
        matches = [process for process in self.all() if prefix and process.id.startswith(id)]
        if len(matches) > 1:
            raise Refusal("conflict", f"More than one process id starts with {id!r}; give more of it.")
        if not matches:
            raise Refusal("not_found", f"The sandbox has no process {id!r}.")
        return matches[0]

    def start(self, id: str, command: Command, timeout: float | None) -> Process:
        """Returns the existing process if `id` was started before."""
        with self._lock:
            self._settled.wait_for(lambda: id not in self._starting)
            if process := self._known.get(id):
                if process.label != command.label:
                    raise Refusal("conflict", f"Process id {id!r} belongs to another command.")
                return process
            if hash(id) in self._forgotten:
                raise Refusal("conflict", f"Process {id!r} has already run, and its result is no longer kept.")
            if len(self._running) + len(self._starting) >= self.limit:
                raise Refusal("conflict", f"The sandbox is already running its limit of {self.limit} commands.")
            family = (
                self._idle_families.pop() if self._idle_families else self._kernel.family(next(self._family_numbers))
            )
            process = Process(id, command, family, Output(self._spool), self._reactor)
            self._starting[id] = {}
            process.limit_time(command.user or self.defaults.user, timeout)
        # Without the lock: the child's user can stop it before it runs its program, and so hold this up.
        outcome: Child | Exception
        try:
            outcome = spawn(command, self.defaults, family.enter())
        except Exception as error:
            outcome = error
        with self._lock:
            self._settle(process, outcome)
        return process

    def idle(self) -> bool:
        """Whether the agent is the only process. Every other is its descendant, since it adopts orphans."""
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return True
        return False

    def forget_rehearsals(self) -> None:
        """Drops the commands that checked the sandbox before it had an owner."""
        with self._lock:
            self._known = {id: process for id, process in self._known.items() if not id.startswith(REHEARSAL)}

    def kill_commands(self) -> None:
        for process in self.all():
            process.signal(signal.SIGKILL)

    def kill_all(self) -> None:
        """Returns once the agent is the only process."""
        while not self.idle():
            send_signal([-1], signal.SIGKILL)
            time.sleep(0.001)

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
                    self._exited(process, os.waitstatus_to_exitcode(status))
                else:
                    for reaped in self._starting.values():
                        reaped[pid] = os.waitstatus_to_exitcode(status)

    def _settle(self, process: Process, outcome: Child | Exception) -> None:
        reaped = self._starting.pop(process.id)
        self._settled.notify_all()
        self._spawned.set()
        if isinstance(outcome, Child):
            process.started(outcome)
            if outcome.pid in reaped:
                self._exited(process, reaped[outcome.pid])
            else:
                self._running[outcome.pid] = process
        elif isinstance(outcome, CannotExecute):
            process.complain(str(outcome))
            self._exited(process, outcome.exit_code)
        else:  # The request was at fault, so its id stays free.
            process.exited(0)
            if process.finished and process.family:  # Otherwise a timeout is still killing it.
                self._idle_families.append(process.family)
            raise outcome
        self._known[process.id] = process
        self._tidy()  # Here it overlaps with the program's own start-up.

    def _exited(self, process: Process, status: int) -> None:
        process.exited(status)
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
