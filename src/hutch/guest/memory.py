"""Frees memory when the host says that the sandbox is at its limit."""

import contextlib
import os
import signal

from .family import read_proc, send_signal
from .processes import Processes


def kill_largest(processes: Processes, needed: int) -> list[dict[str, object]]:
    """Kills processes, largest first, until they add up to `needed` bytes. Returns those killed."""
    candidates = []
    for process in processes.all():
        family = process.family
        for pid in family.members() if family else []:
            with contextlib.suppress(OSError):
                resident = int(read_proc(pid, "statm").split()[1]) * os.sysconf("SC_PAGESIZE")
                candidates.append((resident, pid, process))
    killed: list[dict[str, object]] = []
    for resident, pid, process in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        if needed <= 0:
            break
        with contextlib.suppress(OSError):
            name = read_proc(pid, "comm").strip()
            process.oom_killed = True
            send_signal([pid], signal.SIGKILL)
            killed.append({"process": process.id, "pid": pid, "name": name, "resident": resident})
            needed -= resident
    return killed
