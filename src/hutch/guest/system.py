"""What PID 1 does to the guest: its mounts, privileges and identity."""

import contextlib
import json
import os
import signal
import socket

from . import libc

PRIVATE = "/.hutch"
RUN = "/run/hutch"
WORKSPACE = "/workspace"
# An image holds this file so that gVisor leaves /tmp on the disk; it puts an empty /tmp in memory.
TMP_PLACEHOLDER = "/tmp/.hutch"

NOSUID_NODEV = 6
_MS_RDONLY, _MS_REMOUNT, _MS_BIND = 1, 32, 4096
_PR_SET_DUMPABLE, _PR_SET_NAME = 4, 15
_BOOT_ID = f"{RUN}/private/boot_id"
_OWN_ADDRESS = "127.0.1.1"
_KERNELS_FILE = 4096  # It claims to be empty.
_OVERWRITE = os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK
_DETACH = 2
_mounted = {"/", "/proc"}


def boot() -> int:
    """Prepares the guest. Returns a writable descriptor of the directory that all others see read-only."""
    os.umask(0o022)
    libc.call("prctl", _PR_SET_NAME, "hutch-agent", 0, 0, 0)
    libc.call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    # Handled rather than ignored: an ignored signal stays ignored in children.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)

    private = os.open(PRIVATE, os.O_DIRECTORY)
    mount(PRIVATE, PRIVATE, None, _MS_BIND)
    mount(None, PRIVATE, None, _MS_BIND | _MS_REMOUNT | _MS_RDONLY)

    os.makedirs(RUN, 0o755, exist_ok=True)
    mount("tmpfs", RUN, "tmpfs", NOSUID_NODEV, "size=1m,mode=755")
    os.mkdir(os.path.dirname(_BOOT_ID), 0o700)
    cover("/proc/sys/kernel/random/boot_id", _BOOT_ID)
    with contextlib.suppress(OSError):  # A volume may hide it.
        os.unlink(TMP_PLACEHOLDER)
    return private


def assume_identity(metadata: dict[str, object], resolver: str) -> None:
    write_file(f"{RUN}/metadata.json", json.dumps(metadata) + "\n")
    if (hostname := str(metadata["id"])) == socket.gethostname():
        return
    socket.sethostname(hostname)
    digits = os.urandom(16).hex()
    write_file(_BOOT_ID, f"{digits[:8]}-{digits[8:12]}-4{digits[13:16]}-8{digits[17:20]}-{digits[20:]}\n")
    if (line := f"nameserver {resolver}\n") not in read_file("/etc/resolv.conf"):
        write_file("/etc/resolv.conf", line)
    write_file("/etc/hostname", hostname + "\n")
    hosts = [line for line in read_file("/etc/hosts").splitlines(True) if not line.startswith(f"{_OWN_ADDRESS} ")]
    if not any("localhost" in line for line in hosts):
        hosts.insert(0, "127.0.0.1 localhost\n::1 localhost ip6-localhost\n")
    write_file("/etc/hosts", "".join(hosts).rstrip("\n") + f"\n{_OWN_ADDRESS} {hostname}\n")


def limit_shared_memory(memory: int) -> None:
    # No process can be killed to free this memory, so it may take only half.
    with contextlib.suppress(OSError):
        if not os.listdir("/dev/shm"):  # A new mount would hide what a snapshot had there.
            mount("shm", "/dev/shm", "tmpfs", NOSUID_NODEV, f"size={memory // 2},mode=1777")


def cover(path: str, stand_in: str) -> None:
    write_file(stand_in, "")
    mount(stand_in, path, None, _MS_BIND)


def mount(source: str | None, target: str, kind: str | None, flags: int, options: str | None = None) -> None:
    _mounted.add(os.path.realpath(target))  # First, as nothing may be serving the new mount yet.
    libc.call("mount", source, target, kind, flags, options)


def mount_points() -> list[str]:
    """Oldest first."""
    with open("/proc/self/mounts", "rb") as mounts:
        return [os.fsdecode(line.split()[1].decode("unicode_escape").encode("latin-1")) for line in mounts]


def unmount_others() -> None:
    """Lays bare the files under whatever root has mounted."""
    for path in reversed(mount_points()):
        if path not in _mounted:
            with contextlib.suppress(OSError):  # It is hidden under another.
                libc.call("umount2", path, _DETACH)


def read_file(path: str) -> str:
    with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return os.fsdecode(file.read(os.fstat(file.fileno()).st_size or _KERNELS_FILE))
    return ""


def write_file(path: str, text: str) -> None:
    """Whatever root has done to these files, that must not keep a snapshot from being restored."""
    # Over what is there, so that a claim has no disk block to allocate.
    with contextlib.suppress(OSError), open(os.open(path, _OVERWRITE, 0o644), "wb", buffering=0) as file:
        file.truncate(file.write(os.fsencode(text)))
