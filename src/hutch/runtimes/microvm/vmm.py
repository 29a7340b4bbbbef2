"""What differs between the programs that run a microVM."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from ...host.cgroups import Cgroup
from ...host.config import Runtimes
from .jail import Jail

# A guest stands still while it dozes, which its kernel must not take for a fault. One that panics ends its VMM.
KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet panic=-1 oops=panic pci=off i8042.noaux i8042.nomux i8042.dumbkbd cryptomgr.notests "
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1 sysctl.kernel.hung_task_timeout_secs=0 tsc=nowatchdog "
    "no_timer_check initcall_blacklist=cmos_init audit=0 transparent_hugepage=madvise cgroup_favordynmods=1"
)


@dataclass(frozen=True)
class Plan:
    """`kit` is a directory with the VMM, its guests' kernel and all that the two need."""

    directory: Path
    kit: Path
    build: str
    cpus: int
    ram: int
    emulated: bool
    settings: Runtimes


class Vmm(ABC):
    """One running VMM. Its files have the names that `jail`, `disk` and `memory` give."""

    name: ClassVar[str]
    title: ClassVar[str]
    hands_changes_over: ClassVar[bool] = False
    """Whether `save_devices` copies the changed pages into its jail and forgets them, so that a failure loses them."""

    def __init__(self, plan: Plan, pid: int) -> None:
        self._plan, self._pid = plan, pid

    @staticmethod
    @abstractmethod
    def spawn(plan: Plan, jail: Jail, restoring: bool, cgroup: Cgroup, console: int) -> int:
        """Starts the program, and returns its PID. Its guest does not run yet."""

    @staticmethod
    @abstractmethod
    def trial(kit: Path, initramfs: Path) -> list[str]:
        """A command that boots a guest with no devices on KVM, and prints its console."""

    @abstractmethod
    async def boot(self) -> None: ...

    @abstractmethod
    async def load(self) -> None:
        """Goes on from the state of the devices, and the memory, in its jail."""

    @abstractmethod
    async def pause(self) -> None: ...

    @abstractmethod
    async def resume(self) -> None:
        """Also if it is not paused."""

    @abstractmethod
    async def save_devices(self, whole: bool) -> None: ...

    @abstractmethod
    def save_memory(self, whole: bool) -> None:
        """After `save_devices`: adds a layer with the `whole`, or at least what has changed since the last."""
