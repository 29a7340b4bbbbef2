"""What every runtime offers."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ..host.cgroups import Cgroup
from ..images.base import Image

Saved = dict[str, Any]


@dataclass(frozen=True)
class Launch:
    """Everything that one machine runs on. `mount_disk` works only in a private mount namespace."""

    id: str
    directory: Path
    image: Image
    agent: bytes
    agent_environment: dict[str, str]
    cgroup: Cgroup
    network_namespace: int
    mount_disk: Callable[[Path], None]


class Instance(Protocol):
    saved: Saved
    """JSON that means something to the runtime alone, and lets it find the instance again."""

    def poll(self) -> bool:
        """Whether it is running."""

    async def wait(self) -> str:
        """Returns how it ended. For one caller at a time."""

    def doze(self) -> None:
        """Gives it no more CPU time until `wake`. Both must take microseconds."""

    def wake(self) -> None: ...

    def stop(self) -> None:
        """Ends it at once, without asking the guest. `wait` returns when that is done."""

    def detach(self) -> None:
        """Lets go of it, running or not."""


class Runtime(Protocol):
    name: str
    build: str

    async def start(self, launch: Launch, console: int) -> Instance:
        """Returns when the agent is on its way up. If this fails, removing the cgroup ends what it started."""

    def attach(self, saved: Saved) -> Instance | None:
        """The instance that an earlier daemon started, unless it has gone."""

    def crash_report(self, directory: Path) -> str:
        """What the runtime itself had to say about an instance's end."""

    def host_tasks(self, processes: int) -> int:
        """How many threads on the host are ample for a guest with this many processes."""
