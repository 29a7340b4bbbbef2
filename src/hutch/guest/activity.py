"""What the sandbox's own processes are doing."""

import contextlib
import os
import socket
import sys

from .family import read_proc

_LISTENING = "0A"
_KERNEL_THREAD = 0x20_0000


def sample(ignoring: list[int]) -> dict[str, float]:
    """Their CPU time, and a number that changes whenever one starts, ends or writes."""
    pids, ticks, written = [], 0, 0
    for pid in sorted({int(name) for name in os.listdir("/proc") if name.isdecimal()} - {1, *ignoring}):
        with contextlib.suppress(OSError):
            if int((status := read_proc(pid, "stat").rpartition(") ")[2].split())[6]) & _KERNEL_THREAD:
                continue
            pids.append(pid)
            ticks += sum(map(int, status[11:15]))
            written += int(read_proc(pid, "io").partition("wchar:")[2].split()[0])
    return {"cpu": ticks / os.sysconf("SC_CLK_TCK"), "mark": hash((*pids, written))}


def cpu_seconds() -> float:
    """Of those that have ended too."""
    ended = os.times()
    return sample([])["cpu"] + ended.children_user + ended.children_system


def bound_addresses() -> list[str]:
    """The IPv4 addresses of the sockets that outlive a snapshot: listeners, and all that use UDP."""
    found = set()
    for table in ("tcp", "tcp6", "udp", "udp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, read_proc(1, f"net/{table}").splitlines()[1:]):
                if table.startswith("udp") or row[3] == _LISTENING:
                    last_word = int(row[1].partition(":")[0][-8:], 16)
                    found.add(socket.inet_ntoa(last_word.to_bytes(4, sys.byteorder)))
    return sorted(found)
