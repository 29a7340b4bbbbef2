"""What every runtime offers."""

import os
import signal
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..host.cgroups import Cgroup
from ..host.processes import HostProcess
from ..models.errors import HostError

Saved = dict[str, Any]
_SECONDS, _SLOWEST_BYTES_PER_SECOND = 60, 5 << 20


def time_to_move(size: int, at_least: float = _SECONDS) -> float:
    """A deadline for saving or loading that many bytes."""
    return at_least + size / _SLOWEST_BYTES_PER_SECOND


class TooSlow(HostError):
    """Another attempt would only take as long again."""


def version_of(build: str) -> tuple[int, ...]:
    return tuple(map(int, build.split(".")))


@dataclass(frozen=True)
class Shape:
    """What a guest with a kernel of its own has from its boot on: how many processors, and the two limits."""

    cpus: int
    memory: int
    disk: int


@dataclass(frozen=True)
class Share:
    """A volume for the guest to have at `path`. `mount` puts it on a new directory, and returns the one to share."""

    path: str
    read_only: bool
    mount: Callable[[Path], Path]


@dataclass(frozen=True)
class Launch:
    """Everything that one machine runs on. Its disk and its shares can be mounted only in a private namespace."""

    directory: Path
    rootfs: Path
    agent: bytes
    agent_environment: dict[str, str]
    cgroup: Cgroup
    network_namespace: int
    address: str
    shape: Shape | None
    mount_disk: Callable[[Path], None]
    shares: list[Share]

    def close(self) -> None:
        os.close(self.network_namespace)


class Instance(Protocol):
    saved: Saved
    """JSON that means something to the runtime alone, and lets it find the instance again."""

    def poll(self) -> bool:
        """Whether it is running."""

    async def wait(self) -> str:
        """Returns how it ended. For one caller at a time."""

    async def start(self, state: Path | None, console: int) -> None:
        """For one that was prepared: boots it, or loads what `save` wrote."""

    async def save(self, into: Path, seconds: float, end_connections: Callable[[], Awaitable[None]] | None) -> None:
        """Writes its memory and disk as files in a directory. It runs on, even if this fails, but may have lost its
        connections to the outside. Raises OSError if the host's disk is full.

        `end_connections` refuses or resets those beforehand, and is given if it has any process that could.
        """

    async def recover(self, answers: Callable[[], Awaitable[bool]]) -> None:
        """From a save in which the last daemon died. `answers` says whether its agent does."""

    def memory_to_save(self, held: int) -> int:
        """How much more of the host's it needs during a save, if it holds that much."""

    def disk_used(self, device: str) -> int: ...

    def doze(self) -> None:
        """Gives it no more CPU time until `wake`. Both must take microseconds."""

    def wake(self) -> None: ...

    def stop(self) -> None:
        """Ends it at once, without asking the guest. `wait` returns when that is done."""

    def detach(self) -> None:
        """Lets go of it, running or not."""


class ProcessInstance(ABC):
    """The part of an `Instance` that is the same for any that is one process on the host."""

    def __init__(self, process: HostProcess) -> None:
        self._process = process
        self.saved: Saved = {"pid": process.pid, "started": process.started}

    @abstractmethod
    def describe_exit(self, code: int | None) -> str: ...

    def memory_to_save(self, held: int) -> int:
        return 0

    def poll(self) -> bool:
        return not self._process.ends_within(0)

    async def wait(self) -> str:
        return self.describe_exit(await self._process.wait())

    def doze(self) -> None:
        self._process.signal(signal.SIGSTOP)

    def wake(self) -> None:
        self._process.signal(signal.SIGCONT)

    def stop(self) -> None:
        self._process.signal(signal.SIGKILL)

    def detach(self) -> None:
        self._process.close()


class Runtime(Protocol):
    async def start(self, launch: Launch, state: Path | None, console: int) -> Instance:
        """Boots it, or loads what `save` wrote. If this fails, removing the cgroup ends what it started."""

    async def prepare(self, launch: Launch, console: int) -> Instance:
        """Does as much of `start` as does not depend on the state."""

    def attach(self, saved: Saved, directory: Path) -> Instance | None:
        """The instance that an earlier daemon started, unless it has gone."""

    def crash_report(self, directory: Path) -> str:
        """What the runtime itself had to say about an instance's end."""

    def host_tasks(self, processes: int) -> int:
        """How many threads on the host are ample for a guest with this many processes."""
