"""QEMU's `microvm` machine, driven through QMP."""

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

lazy from qemu import qmp

from ...host.cgroups import Cgroup
from ...models.errors import HostError
from ..interface import version_of
from ..microvm import disk, memory, tap
from ..microvm.jail import IMAGE, INITRAMFS, KIT, STATE, Jail
from ..microvm.kernel import BUSYBOX, KERNEL
from ..microvm.vmm import KERNEL_ARGUMENTS, Plan, Vmm
from . import install
from .pages import Pages

_SOCKET = "qmp"
_LOADS_FILES = (8, 2)
_BARE = [
    *("-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-bios", "qboot.rom"),
    *("-chardev", "stdio,id=console,signal=off", "-serial", "chardev:console"),
    *("-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"),
]
_MACHINE = "microvm,acpi=on,pcie=off,usb=off,rtc=on,mem-merge=off,dump-guest-core=off,suppress-vmdesc=on"
_KVM = ["-accel", "kvm", "-cpu", "host,vmx=off,svm=off"]
_EMULATED = ["-accel", "tcg,tb-size=128", "-cpu", "max,la57=off,svm=off"]
_REBOOT = " reboot=t"


class Qemu(Vmm):
    name, title = "qemu", "QEMU"

    def __init__(self, plan: Plan, pid: int) -> None:
        super().__init__(plan, pid)
        self._pages = Pages(pid, plan.ram)

    @staticmethod
    def spawn(plan: Plan, jail: Jail, restoring: bool, cgroup: Cgroup, console: int) -> int:
        for device in ("/dev/net/tun", *([] if plan.emulated else ["/dev/kvm"])):
            jail.add_device(device)
        command = [f"/{KIT}/{BUSYBOX}", "env", f"QEMU_MODULE_DIR=/{KIT}", *install.command(f"/{KIT}")]
        command += [*_BARE, *(_EMULATED if plan.emulated else _KVM), "-S"]
        command += ["-smp", str(plan.cpus), *_memory(plan, jail, restoring), *_devices(plan)]
        if not restoring:
            arguments = KERNEL_ARGUMENTS + _REBOOT + (_when_emulated() if plan.emulated else "")
            command += ["-kernel", f"/{KIT}/{KERNEL}", "-initrd", f"/{INITRAMFS}", "-append", arguments]
        with contextlib.ExitStack() as undo:
            control = undo.enter_context(socket.socket(socket.AF_UNIX))
            control.bind(undo.enter_context(_socket_path(plan.directory)))
            control.listen()
            fds = [control.fileno()]
            if restoring and version_of(plan.build) >= _LOADS_FILES:
                command += ["-incoming", f"file:/{STATE}"]
            elif restoring:
                fds.append(undo.enter_context((jail.root / STATE).open("rb")).fileno())
                command += ["-incoming", f"fd:{fds[-1]}"]
            command += ["-chardev", f"socket,id=qmp,fd={control.fileno()},server=on,wait=off"]
            command += ["-qmp", "chardev:qmp", "-global", "migration.send-configuration=off"]
            return jail.run(command, cgroup, console, enter=True, fds=fds)

    @staticmethod
    def trial(kit: Path, initramfs: Path) -> list[str]:
        boot = ["-kernel", str(kit / KERNEL), "-initrd", str(initramfs), "-append", KERNEL_ARGUMENTS + _REBOOT]
        return [*install.command(kit), *_BARE, *_KVM, "-machine", _MACHINE, "-m", "192M", *boot]

    async def boot(self) -> None:
        await self.resume()

    async def load(self) -> None:
        """If it has yet to finish loading, it goes on when it has."""
        await self.resume()

    async def pause(self) -> None:
        await self._execute("stop")

    async def resume(self) -> None:
        await self._execute("cont")

    async def save_devices(self, whole: bool) -> None:
        """Despite its name, the command needs no Xen. It alone leaves the memory out."""
        await self._execute("xen-save-devices-state", filename=f"/{STATE}", live=False)

    def save_memory(self, whole: bool) -> None:
        with self._pages.changes((self._plan.directory / _backing(self._plan)).stat().st_ino) as (source, base, ranges):
            memory.add_layer(self._plan.directory, source, self._plan.ram, None if whole else ranges, base)

    async def _execute(self, command: str, **arguments: object) -> None:
        client = qmp.QMPClient()
        client.logger.disabled = True
        try:
            with _socket_path(self._plan.directory) as path:
                await client.connect(path)
            await client.execute(command, arguments)
        except (qmp.QMPError, EOFError) as error:
            raise HostError(f"QEMU failed: {str(error)[:500]}") from error
        finally:
            with contextlib.suppress(Exception):  # It raises again whatever ended the connection.
                await client.disconnect()


def _when_emulated() -> str:
    """The guest reads the host's time stamp counter. On a busy host it fails to measure its rate, and then hangs.

    Linux shows that rate, doubled, as BogoMIPS. A guest's defences against a real processor would only cost time.
    """
    doubled = re.findall(r"bogomips\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text())[0]
    return f" tsc=reliable tsc_early_khz={round(float(doubled) * 500)} mitigations=off"


def _backing(plan: Plan) -> str:
    return memory.STACKED if version_of(plan.build) >= install.SHARES_MEMORY else "own-memory"


def _memory(plan: Plan, jail: Jail, restoring: bool) -> list[str]:
    """A private mapping of a file, even when it is new, so that the pages that it writes can be told from the rest."""
    backing = plan.directory / _backing(plan)
    shared = backing.name == memory.STACKED
    if not (restoring and shared):
        with backing.open("xb") as file:
            file.truncate(plan.ram)
            if restoring:
                memory.stack_into(plan.directory, file.fileno())
    jail.bind(backing, memory.STACKED, writable=not shared)
    options = f"size={plan.ram},mem-path=/{memory.STACKED},share=off" + ",readonly=on,rom=off" * shared
    return ["-object", f"memory-backend-file,id=ram,{options}", "-machine", f"{_MACHINE},memory-backend=ram"]


def _devices(plan: Plan) -> list[str]:
    rates = f"throttling.bps-total={plan.settings.disk_rate},throttling.iops-total={plan.settings.disk_operations}"
    drive = f"if=none,format=raw,file.locking=off,cache=unsafe,{rates}"
    return [
        *("-global", "virtio-mmio.force-legacy=false"),
        *("-drive", f"id=image,file=/{IMAGE},readonly=on,{drive}", "-device", "virtio-blk-device,drive=image"),
        *("-drive", f"id=disk,file=/{disk.NAME},discard=unmap,werror=report,{drive}"),
        *("-device", "virtio-blk-device,drive=disk"),
        *("-netdev", f"tap,id=net,ifname={tap.NAME},script=,downscript="),
        *("-device", f"virtio-net-device,netdev=net,mac={tap.GUEST_MAC}"),
    ]


@contextlib.contextmanager
def _socket_path(directory: Path) -> Iterator[str]:
    """One that is short enough for a socket."""
    parent = os.open(directory, os.O_PATH)
    try:
        yield f"/proc/self/fd/{parent}/{_SOCKET}"
    finally:
        os.close(parent)
