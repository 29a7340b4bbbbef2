"""The cgroup under which one home keeps its machines."""

import contextlib
import errno
import os
import time
from collections.abc import Callable
from pathlib import Path

from ..models.errors import HostError
from .cgroups import CONTROLLERS, read_counters, write_setting

_DAEMON_LEAF = "daemon"
_MOVE_ATTEMPTS = 100


class CgroupTree:
    def __init__(self, name: str) -> None:
        own = _own_cgroups()
        if all(controller in own for controller in CONTROLLERS):
            self.version = 1
            self._parents = {controller: own[controller][1] / name for controller in CONTROLLERS}
            for parent in self._parents.values():
                parent.mkdir(exist_ok=True)
        elif "" in own:
            self.version = 2
            self._parents = dict.fromkeys(CONTROLLERS, _make_v2_parent(*own[""], name))
        else:
            raise HostError(f"The {', '.join(CONTROLLERS)} cgroup controllers are not all mounted.")
        # Together, the sandboxes must leave the host some process ids.
        available = min(int(Path("/proc/sys/kernel", limit).read_text()) for limit in ("pid_max", "threads-max"))
        write_setting(self._parents["pids"] / "pids.max", available * 3 // 4)
        usage, *limits = (
            ("memory.usage_in_bytes", "memory.limit_in_bytes")
            if self.version == 1
            else ("memory.current", "memory.max", "memory.high")
        )
        self._memory_ceilings = [
            (int(limit), ancestor / usage)
            for ancestor in self._parents["memory"].parents
            for setting in limits
            if (ancestor / setting).exists()
            and (limit := (ancestor / setting).read_text().strip()).isdecimal()
            and int(limit) < 1 << 60
        ]

    def paths_for(self, machine: str) -> dict[str, str]:
        return {controller: str(parent / machine) for controller, parent in self._parents.items()}

    def memory_room(self) -> list[tuple[int, int]]:
        """The size of each memory limit above the sandboxes, and what is available under it."""
        prefix = "total_" if self.version == 1 else ""
        room = []
        for limit, usage in self._memory_ceilings:
            stat = read_counters(usage.with_name("memory.stat"))
            cache = stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
            room.append((limit, limit - int(usage.read_bytes()) + cache))
        return room

    def prune_above(self, paths: dict[str, str]) -> None:
        """Removes the parent, once empty, of a machine that a daemon in another cgroup started."""
        _remove_if_empty({Path(path).parent for path in paths.values()} - set(self._parents.values()))

    def close(self) -> None:
        _remove_if_empty(set(self._parents.values()))
        if self.version == 2:
            with contextlib.suppress(OSError):
                _give_back(self._parents["pids"].parent)


def _remove_if_empty(directories: set[Path]) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            directory.rmdir()


def _own_cgroups() -> dict[str, tuple[Path, Path]]:
    """For each controller, where it is mounted and this process's cgroup in it. Version 2 has the key ""."""
    memberships: dict[str, Path] = {}
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        memberships |= dict.fromkeys(controllers.split(","), Path(path))
    own = {}
    for line in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, filesystem = line.partition(" - ")
        root, mount_point = mount.split()[3:5]
        kind, *_, options = filesystem.split()
        for controller in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, []):
            if controller in memberships and memberships[controller].is_relative_to(root):
                own[controller] = Path(mount_point), mount_point / memberships[controller].relative_to(root)
    return own


def _make_v2_parent(top: Path, own: Path, name: str) -> Path:
    """Beneath the daemon's cgroup if that was delegated to it, and otherwise at the top, as Docker does.

    Version 2 lets no cgroup with processes in it, such as a login session's, hand controllers down.
    """
    if own.name == _DAEMON_LEAF and own != top and not _is_delegated(own):
        own = own.parent  # An earlier run moved whatever started this one.
    base = own if _is_delegated(own) else top
    if missing := set(CONTROLLERS) - set((base / "cgroup.controllers").read_text().split()):
        raise HostError(f"The cgroup {base} has not been given these controllers: {', '.join(sorted(missing))}.")
    (base / name).mkdir(exist_ok=True)
    try:
        _hand_down_controllers(base)
        _hand_down_controllers(base / name)
    except OSError:
        _remove_if_empty({base / name})
        raise
    return base / name


def _is_delegated(cgroup: Path) -> bool:
    return not {"trusted.delegate", "user.delegate"}.isdisjoint(os.listxattr(cgroup))


def _hand_down_controllers(cgroup: Path) -> None:
    control = cgroup / "cgroup.subtree_control"
    if set(CONTROLLERS) <= set(control.read_text().split()):
        return
    # All in one write: with only cpu or pids on, a cgroup that has processes turns into a threaded domain.
    enable = " ".join(f"+{controller}" for controller in CONTROLLERS)
    # Only the host's root may keep its processes. A container's top cgroup looks like it, but may not.
    _once_vacated(cgroup, cgroup / _DAEMON_LEAF, lambda: write_setting(control, enable))


def _give_back(base: Path) -> None:
    """Undoes the move into the leaf if nothing else is beneath `base`. Until then no process can start in it."""
    leaf = base / _DAEMON_LEAF
    if _is_root(base) or [child for child in base.iterdir() if child.is_dir()] != [leaf]:
        return
    write_setting(base / "cgroup.subtree_control", " ".join(f"-{controller}" for controller in CONTROLLERS))
    _once_vacated(leaf, base, leaf.rmdir)


def _is_root(cgroup: Path) -> bool:
    return not (cgroup / "cgroup.type").exists()


def _once_vacated(cgroup: Path, destination: Path, action: Callable[[], None]) -> None:
    """Moves the processes out for as long as the kernel refuses `action`: they may fork and exit meanwhile."""
    for _ in range(_MOVE_ATTEMPTS):
        try:
            return action()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        destination.mkdir(exist_ok=True)
        # A process outside this PID namespace is listed as 0, and cannot be moved from here.
        for pid in set((cgroup / "cgroup.procs").read_text().split()) - {"0"}:
            with contextlib.suppress(ProcessLookupError):
                write_setting(destination / "cgroup.procs", pid)
        time.sleep(0.001)  # One that is exiting cannot be moved either, but soon goes.
    return action()
