"""Starts, saves and watches microVMs, whichever VMM runs them."""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from ...host import namespaces
from ...host.config import Runtimes
from ...host.processes import HostProcess
from ...models.errors import HostError
from ..interface import Launch, ProcessInstance, Saved, Shape, TooSlow
from . import disk, initramfs, jail, memory, tap, volumes
from .vmm import Plan, Vmm

# Present from before a pause until after its resume, for a daemon that follows one that died in between.
_PAUSED = "paused"
_SECONDS = 60
_LARGEST_STATE = 32 << 20


class MicroVmInstance(ProcessInstance):
    def __init__(self, runtime: MicroVm, directory: Path, shape: Shape, process: HostProcess) -> None:
        super().__init__(process)
        self.saved["shape"] = vars(shape)
        self.stack: memory.Stack | None = None
        self._directory, self._shape, self._start_timeout = directory, shape, runtime.settings.start_timeout
        self._vmm = runtime.vmm(runtime.plan(directory, shape), process.pid)

    async def start(self, state: Path | None, console: int) -> None:
        async with self._in_time(self._start_timeout):
            await (self._vmm.load() if state else self._vmm.boot())

    async def save(self, into: Path, seconds: float, end_connections: Callable[[], Awaitable[None]] | None) -> None:
        """It keeps its connections. The agent of a guest that is restored ends them."""
        whole = not await asyncio.to_thread(memory.can_build_on, self._directory)
        (self._directory / _PAUSED).touch()
        if whole or self._vmm.hands_changes_over:
            memory.distrust(self._directory)
        try:
            async with self._in_time(seconds):
                await self._vmm.pause()
                await self._vmm.save_devices(whole)
            await asyncio.to_thread(self._write, into, whole)
        finally:
            await self._resume()
        await asyncio.to_thread(memory.hand_over, self._directory, memory.ram_for(self._shape.memory), into)

    async def recover(self, answers: Callable[[], Awaitable[bool]]) -> None:
        if (self._directory / _PAUSED).exists():
            await self._resume()

    def memory_to_save(self, held: int) -> int:
        if not self._vmm.hands_changes_over:
            return 0
        return memory.ram_for(self._shape.memory) if memory.is_distrusted(self._directory) else held

    def disk_used(self, device: str) -> int:
        return disk.used(self._directory)

    def describe_exit(self, code: int | None) -> str:
        if code is None:
            return f"{self._vmm.title} exited"
        if code == 0:
            return "its kernel stopped, for a reboot, a power-off or a panic; `hutch logs` shows its console"
        if code < 0:
            return f"{self._vmm.title} was ended by signal {-code} ({signal.strsignal(-code)})"
        return f"{self._vmm.title} exited with code {code}"

    def _write(self, into: Path, whole: bool) -> None:
        with jail.opened(self._process.pid, jail.STATE, os.O_RDONLY) as state:
            (into / jail.STATE).write_bytes(os.read(state, _LARGEST_STATE))
        self._vmm.save_memory(whole)
        disk.save(self._directory, self._shape.disk, into)

    async def _resume(self) -> None:
        with contextlib.suppress(OSError, HostError):  # It has died, or the next daemon tries again.
            async with self._in_time(_SECONDS):
                await self._vmm.resume()
            (self._directory / _PAUSED).unlink()

    @contextlib.asynccontextmanager
    async def _in_time(self, seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise TooSlow(f"{self._vmm.title} did not answer within {seconds:.0f} s") from None


@dataclass(frozen=True)
class MicroVm:
    """`program` is the directory that `Plan` calls its kit."""

    vmm: type[Vmm]
    program: Path
    build: str
    emulated: bool
    settings: Runtimes

    def plan(self, directory: Path, shape: Shape) -> Plan:
        ram = memory.ram_for(shape.memory)
        return Plan(directory, self.program, self.build, shape.cpus, ram, self.emulated, self.settings)

    async def start(self, launch: Launch, state: Path | None, console: int) -> MicroVmInstance:
        assert launch.shape
        stack = memory.Stack.of(state) if state else None
        await asyncio.to_thread(disk.make, launch.directory, launch.shape.disk, state)
        if stack:
            await asyncio.to_thread(stack.give_to, launch.directory)
        pid = await namespaces.in_new_thread(lambda: self._spawn(launch, state, console))
        instance = MicroVmInstance(self, launch.directory, launch.shape, HostProcess(pid))
        instance.stack = stack
        try:
            await volumes.serve(launch, console)
            await instance.start(state, console)
        except BaseException:
            instance.stop()
            await instance.wait()
            instance.detach()
            raise
        return instance

    async def prepare(self, launch: Launch, console: int) -> MicroVmInstance:
        raise HostError("A microVM starts from its template, and has no spares.")

    def attach(self, saved: Saved, directory: Path) -> MicroVmInstance | None:
        try:
            process = HostProcess(saved["pid"], saved["started"])
        except ProcessLookupError:
            return None
        return MicroVmInstance(self, directory, Shape(**saved["shape"]), process)

    def crash_report(self, directory: Path) -> str:
        return ""  # A VMM says it on the console.

    def host_tasks(self, processes: int) -> int:
        return 256

    def _spawn(self, launch: Launch, state: Path | None, console: int) -> int:
        assert launch.shape
        plan = self.plan(directory := launch.directory, launch.shape)
        namespaces.enter_network(launch.network_namespace)
        tap.make(launch.address, jail.owner_of(directory), self.settings.network_rate)
        largest_file = max(plan.ram, disk.size_for(launch.shape.disk))
        made = jail.Jail(directory, self.vmm.name, plan.ram + 2 * _LARGEST_STATE, largest_file)
        made.bind(self.program, jail.KIT)
        made.bind(launch.rootfs, jail.IMAGE)
        made.bind(directory / disk.NAME, disk.NAME, writable=True)
        if state:
            made.put(jail.STATE, (state / jail.STATE).read_bytes())
        else:
            made.put(jail.INITRAMFS, initramfs.for_guest(self.program, launch))
        return self.vmm.spawn(plan, made, bool(state), launch.cgroup, console)
