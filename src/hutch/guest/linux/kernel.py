"""Sets a guest's own Linux up, and brings it up to date after a restore."""

import contextlib
import fcntl
import os
import re
import resource
import struct
import time
from collections.abc import Callable
from itertools import count

from .. import system
from ..family import Family
from ..kernel import Kernel
from . import sockets
from .volumes import PRIVILEGED_PORTS, Volumes

_CGROUPS = "/sys/fs/cgroup"
_COMMANDS = f"{_CGROUPS}/commands"
_DISK = "/sys/fs/ext4/vdb"
# The overlay's upper directory, which the initramfs leaves open.
_UPPER = 3
_NOSUID, _REMOUNT = 2, 32
_OPEN_FILES = 65536
_LINKS = {"fd": "/proc/self/fd", **{n: f"/proc/self/fd/{i}" for i, n in enumerate(("stdin", "stdout", "stderr"))}}
_SETTINGS = {
    # A command that is killed for memory is the user's affair, and a list of all processes would flood the console.
    "vm/oom_dump_tasks": 0,
    # Programs reserve far more than they use, and a small guest would refuse what a large host allows.
    "vm/overcommit_memory": 1,
    # As in a container, any user may serve on port 80 or read the kernel's log.
    "net/ipv4/ip_unprivileged_port_start": PRIVILEGED_PORTS.stop,
    "kernel/dmesg_restrict": 0,
    "fs/file-max": 1 << 20,
    "net/ipv4/ping_group_range": "0 2147483647",
    "net/ipv6/conf/eth0/disable_ipv6": 1,
    "fs/inotify/max_user_watches": 1 << 19,
    "fs/inotify/max_user_instances": 1024,
}
_ADD_ENTROPY, _RESEED = 0x4008_5203, 0x5207
_ADD_A_LOOP_DEVICE = 0x4C80
_VICTIM = re.compile(rb"Killed process (\d+) \((.*)\) total-vm:\d+kB, anon-rss:(\d+)kB")
_REPORTED_AT_ONCE = 100
_LONGEST_DELAY = 30 * 10**9


class _Family(Family):
    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._door, self._oom_kills = os.open(f"{path}/cgroup.procs", os.O_WRONLY), 0

    def enter(self) -> Callable[[], object]:
        """Joining is never refused for the limit on processes, so a full sandbox can still be inspected."""
        self.ran_out_of_memory()
        return lambda: os.write(self._door, b"0")

    def ran_out_of_memory(self) -> bool:
        before = self._oom_kills
        with contextlib.suppress(OSError), open(f"{self._path}/memory.events", "rb", buffering=0) as events:
            self._oom_kills = int(events.read().partition(b"oom_kill ")[2].split()[0])
        return self._oom_kills > before


class Linux(Kernel):
    """Commands are in a cgroup with the sandbox's limits. The agent is outside it."""

    def __init__(self, booted_at: int) -> None:
        self.volumes = Volumes()
        self._frozen: list[str] = []
        self._loop_numbers = count(1000)  # Clear of those that programs take.
        _set_clock(booted_at)
        os.set_inheritable(_UPPER, False)
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES, _OPEN_FILES))
        for name, value in _SETTINGS.items():
            system.write_file(f"/proc/sys/{name}", str(value))
        system.write_file(f"{_CGROUPS}/cgroup.subtree_control", "+cpu +memory +pids")
        os.mkdir(_COMMANDS)
        system.write_file(f"{_COMMANDS}/cgroup.subtree_control", "+memory")
        self._log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        os.lseek(self._log, 0, os.SEEK_END)
        disk = os.statvfs(_UPPER)
        self._blocks, self._block = disk.f_bfree, disk.f_frsize

    @staticmethod
    def mount_the_usual() -> None:
        system.mount("dev", "/dev", "devtmpfs", _NOSUID)
        system.mount(None, "/dev", None, _NOSUID | _REMOUNT, "size=1m")
        for directory in ("/dev/pts", "/dev/shm", "/dev/mqueue"):
            os.mkdir(directory)
        system.mount("devpts", "/dev/pts", "devpts", _NOSUID, "gid=5,mode=620,ptmxmode=666")
        system.mount("mqueue", "/dev/mqueue", "mqueue", system.NOSUID_NODEV)
        system.mount("sysfs", "/sys", "sysfs", system.NOSUID_NODEV)
        system.mount("cgroup2", _CGROUPS, "cgroup2", system.NOSUID_NODEV)
        for name, target in _LINKS.items():
            os.symlink(target, f"/dev/{name}")
        os.chmod("/dev/fuse", 0o666)

    def family(self, name: int | str) -> Family:
        return _Family(f"{_COMMANDS}/{name}")

    def limit(self, memory: int, processes: int) -> None:
        system.write_file(f"{_COMMANDS}/memory.max", str(memory))
        system.write_file(f"{_COMMANDS}/pids.max", str(processes))

    def limit_disk(self, size: int) -> None:
        system.write_file(f"{_DISK}/reserved_clusters", str(max(self._blocks - size // self._block, 0)))

    def fuse_source(self) -> tuple[str, str]:
        """Linux waits for that only if the mount is of a block device, though it never reads the device."""
        with open("/dev/loop-control", "rb") as control:
            return f"/dev/loop{fcntl.ioctl(control, _ADD_A_LOOP_DEVICE, next(self._loop_numbers))}", "fuseblk"

    def freeze(self) -> None:
        """A copy's processes then run no instruction before it has the time and entropy of its own."""
        self.volumes.refuse_deleted_files()
        for family in os.scandir(_COMMANDS):
            if family.is_dir() and "populated 1" in system.read_file(f"{family.path}/cgroup.events"):
                system.write_file(f"{family.path}/cgroup.freeze", "1")
                self._frozen.append(family.path)
        self.volumes.write_out()
        self.volumes.suspend()

    def wake(self, now: int, seed: bytes, hub: str) -> None:
        """First of all after a restore. Its processes stay frozen."""
        _set_clock(now)
        with open("/dev/urandom", "wb") as pool:
            fcntl.ioctl(pool, _ADD_ENTROPY, struct.pack("ii", 8 * len(seed), len(seed)) + seed)
            fcntl.ioctl(pool, _RESEED)
        sockets.end_those_to_the_outside(hub)
        self.volumes.resume(restored=True)

    def thaw(self, now: int) -> None:
        _set_clock(now)
        self.volumes.resume()
        while self._frozen:
            system.write_file(f"{self._frozen.pop()}/cgroup.freeze", "0")

    def was_moved(self, directory: str) -> bool:
        with contextlib.suppress(OSError):
            return bool(os.getxattr(f"/proc/self/fd/{_UPPER}{directory}", "trusted.overlay.redirect"))
        return False

    def victims(self) -> list[dict[str, object]]:
        """The processes that have been killed for memory since the last call."""
        found: list[dict[str, object]] = []
        with contextlib.suppress(BlockingIOError):
            while len(found) < _REPORTED_AT_ONCE:
                with contextlib.suppress(BrokenPipeError):  # Some lines were overwritten.
                    if killed := _VICTIM.search(os.read(self._log, 8192)):
                        pid, name, resident = killed.groups()
                        found.append({"pid": int(pid), "name": name.decode(), "resident": int(resident) << 10})
        return found


def _set_clock(now: int) -> None:
    """Not back by as little as the call may have taken to arrive."""
    if not now <= time.time_ns() <= now + _LONGEST_DELAY:
        time.clock_settime_ns(time.CLOCK_REALTIME, now)
