"""All that a VMM can see: a small file system in memory, with its guest's files bound into it."""

import contextlib
import os
import stat
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...host import namespaces, programs
from ...host.cgroups import Cgroup
from ...models.errors import HostError
from .kernel import BUSYBOX

KIT, IMAGE, INITRAMFS, STATE = "kit", "image", "initramfs", "state"
# systemd lists this range as unused. Each machine has an id of its own from it.
_FIRST_ID, _IDS = 0x7000_0000, 0x0FFE_0000
# When the whole host runs out of memory, its kernel should take a sandbox before anything else.
_OOM_SCORE = "500"


class Jail:
    """Made on a thread that is left in its namespaces. `root` is where Firecracker's jailer expects it."""

    def __init__(self, directory: Path, program: str, size: int, largest_file: int) -> None:
        self.id, self.owner, self._largest_file = directory.name, owner_of(directory), largest_file
        self.base = directory / "jail"
        self.root = self.base / program / self.id / "root"
        namespaces.unshare(namespaces.MOUNT)
        self.root.mkdir(parents=True)
        namespaces.mount("jail", self.root, "tmpfs", f"size={size},nr_inodes=64,huge=never,mode=755,uid={self.owner}")

    def bind(self, source: Path, name: str, *, writable: bool = False) -> None:
        target = self.root / name
        target.mkdir() if source.is_dir() else target.touch()
        namespaces.bind(source, target, writable=writable)
        if writable:
            os.chown(target, self.owner, self.owner)

    def put(self, name: str, data: bytes) -> None:
        (self.root / name).write_bytes(data)
        os.chown(self.root / name, self.owner, self.owner)

    def add_device(self, path: str) -> None:
        (node := self.root / path.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(node, stat.S_IFCHR | 0o600, os.stat(path).st_rdev)
        os.chown(node, self.owner, self.owner)

    def run(self, command: Sequence[str], cgroup: Cgroup, console: int, *, enter: bool, fds: Sequence[int] = ()) -> int:
        """As PID 1 of a new namespace. Unless it is to `enter` the jail, it is a jailer that does so itself."""
        with contextlib.ExitStack() as undo:
            doors = [undo.enter_context(open(path, "w")).fileno() for path in cgroup.entrances()]
            nothing = undo.enter_context(open(os.devnull))
            undo.callback(os.close, proc := os.open("/proc", os.O_PATH))
            script = "".join(f"echo 0 >&{door} && exec {door}>&- && " for door in doors)
            script += f'ulimit -f {self._largest_file // 512} && exec "$@"'
            os.chdir(self.root)
            if enter:
                namespaces.pivot_root(self.root)
            os.unshare(os.CLONE_NEWPID | os.CLONE_NEWIPC | os.CLONE_NEWUTS)
            started = subprocess.Popen(
                [f"{KIT}/{BUSYBOX}", "sh", "-c", script, "sh", *command],
                stdin=nothing,
                stdout=console,
                stderr=console,
                env=programs.CLEAN_ENVIRONMENT,
                pass_fds=[*doors, *fds],
                start_new_session=True,
                user=self.owner if enter else None,
                group=self.owner if enter else None,
                extra_groups=[],
            )
            started.returncode = 0  # Whoever watches it reaps it.
            undo.callback(os.close, score := os.open(f"{started.pid}/oom_score_adj", os.O_WRONLY, dir_fd=proc))
            os.write(score, _OOM_SCORE.encode())
        return started.pid


def owner_of(directory: Path) -> int:
    return _FIRST_ID + int(directory.name, 16) % _IDS


@contextlib.contextmanager
def opened(pid: int, name: str, flags: int) -> Iterator[int]:
    """A file in the jail of a running VMM, which may have put a link or a pipe in its place."""
    fd = os.open(f"/proc/{pid}/root/{name}", flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if stat.S_IFMT(os.fstat(fd).st_mode) not in (stat.S_IFREG, stat.S_IFSOCK):
            raise HostError(f"the VMM has replaced its file {name!r}")
        yield fd
    finally:
        os.close(fd)
