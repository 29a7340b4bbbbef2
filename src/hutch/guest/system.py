"""What PID 1 does to the guest: its mounts, privileges and identity."""

import json
import os
import resource
import signal
import socket

from . import libc

PRIVATE = "/.hutch"
RUN = "/run/hutch"
GROUPS = f"{RUN}/private/groups"
WORKSPACE = "/workspace"
# An image holds this file so that gVisor leaves /tmp on the disk; it puts an empty /tmp in memory.
TMP_PLACEHOLDER = "/tmp/.hutch"

_MS_RDONLY, _MS_NOSUID_NODEV, _MS_REMOUNT, _MS_BIND = 1, 6, 32, 4096
_PR_SET_DUMPABLE, _PR_SET_NAME, _PR_CAPBSET_DROP = 4, 15, 24
# Either of these would exempt a process from the process limit.
_CAP_SYS_ADMIN, _CAP_SYS_RESOURCE = 21, 24
_MEMINFO = f"{RUN}/private/meminfo"


def boot() -> int:
    """Prepares the guest. Returns a writable descriptor of the directory that all others see read-only."""
    os.umask(0o022)
    libc.call("prctl", _PR_SET_NAME, "hutch-agent", 0, 0, 0)
    libc.call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    for capability in (_CAP_SYS_ADMIN, _CAP_SYS_RESOURCE):
        libc.call("prctl", _PR_CAPBSET_DROP, capability, 0, 0, 0)
    # Handled rather than ignored: an ignored signal stays ignored in children.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)

    private = os.open(PRIVATE, os.O_DIRECTORY)
    _mount(PRIVATE, PRIVATE, None, _MS_BIND)
    _mount(None, PRIVATE, None, _MS_BIND | _MS_REMOUNT | _MS_RDONLY)

    os.makedirs(RUN, 0o755, exist_ok=True)
    _mount("tmpfs", RUN, "tmpfs", _MS_NOSUID_NODEV, "size=1m,mode=755")
    os.mkdir(os.path.dirname(GROUPS), 0o700)
    os.mkdir(GROUPS, 0o700)
    _mount("cgroup", GROUPS, "cgroup", _MS_NOSUID_NODEV, "job")
    _write(_MEMINFO, "")
    _mount(_MEMINFO, "/proc/meminfo", None, _MS_BIND)
    os.unlink(TMP_PLACEHOLDER)
    return private


def assume_identity(metadata: dict[str, object]) -> None:
    hostname = str(metadata["id"])
    socket.sethostname(hostname)
    _write(f"{RUN}/metadata.json", json.dumps(metadata) + "\n")
    _write("/etc/hostname", hostname + "\n")
    _write("/etc/hosts", f"127.0.0.1 localhost\n::1 localhost ip6-localhost\n127.0.1.1 {hostname}\n")


def assume_limits(memory: int, processes: int) -> None:
    # Programs size their heaps by this, and gVisor's own copy describes the host.
    sizes = dict.fromkeys(("MemTotal", "MemFree", "MemAvailable"), memory >> 10)
    sizes |= dict.fromkeys(("Buffers", "Cached", "SwapTotal", "SwapFree"), 0)
    _write(_MEMINFO, "".join(f"{name + ':':<16}{size:>8} kB\n" for name, size in sizes.items()))
    # No process can be killed to free this memory, so it may take only half.
    _mount("shm", "/dev/shm", "tmpfs", _MS_NOSUID_NODEV, f"size={memory // 2},mode=1777")
    resource.setrlimit(resource.RLIMIT_NPROC, (processes, processes))


def _mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    libc.call("mount", source, target, kind, flags, options)


def _write(path: str, text: str) -> None:
    # Over what is there, so that a claim has no disk block to allocate.
    fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    try:
        os.ftruncate(fd, os.write(fd, text.encode()))
    finally:
        os.close(fd)
