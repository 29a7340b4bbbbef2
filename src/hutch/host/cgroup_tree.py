"""The cgroup under which one home keeps its machines."""

import contextlib
import os
from pathlib import Path

from ..models.errors import HostError
from .cgroups import CONTROLLERS, read_counters, write_setting

_DAEMON_LEAF = "daemon"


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
        names = (
            ("memory.limit_in_bytes", "memory.usage_in_bytes")
            if self.version == 1
            else ("memory.max", "memory.current")
        )
        self._memory_ceilings = [
            (int(limit), ancestor / names[1])
            for ancestor in self._parents["memory"].parents
            if (ancestor / names[0]).exists()
            and (limit := (ancestor / names[0]).read_text().strip()).isdecimal()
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
    if own != top and {"trusted.delegate", "user.delegate"} & set(os.listxattr(own)):
        (own / _DAEMON_LEAF).mkdir(exist_ok=True)
        for pid in (own / "cgroup.procs").read_text().split():
            write_setting(own / _DAEMON_LEAF / "cgroup.procs", pid)
        top = own
    _hand_down_controllers(top)
    (top / name).mkdir(exist_ok=True)
    _hand_down_controllers(top / name)
    return top / name


def _hand_down_controllers(cgroup: Path) -> None:
    control = cgroup / "cgroup.subtree_control"
    for controller in set(CONTROLLERS) - set(control.read_text().split()):
        write_setting(control, f"+{controller}")
