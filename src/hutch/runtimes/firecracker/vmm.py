"""Firecracker under its jailer, driven through its API."""

import asyncio
import contextlib
import json
import os
from pathlib import Path
from typing import Any

lazy import aiohttp

from ...host.backoff import attempts
from ...host.cgroups import Cgroup
from ...host.disks import extents
from ...models.errors import HostError
from ..interface import version_of
from ..microvm import disk, jail, memory, tap
from ..microvm.jail import IMAGE, INITRAMFS, KIT, STATE, Jail
from ..microvm.kernel import KERNEL
from ..microvm.vmm import KERNEL_ARGUMENTS, Plan, Vmm
from .install import FIRECRACKER, JAILER

# Until the jailer has done its work, the process's root is the host's, which must have no file of the socket's name.
_SOCKET, _CHANGES = "api-{}", "changes"
_ARGUMENTS = f"{KERNEL_ARGUMENTS} reboot=k"
_RENAMES_TRACKING, _DISCARDS = (1, 13), (1, 17)
# VMX and SVM. A guest that had them could reach the host's code for nested guests, whose state no snapshot has.
_NESTING = {"0x1": "0b0xxxxx", "0x80000001": "0b0xx"}
_START_SECONDS = 30
_LONGEST_REPLY = 1000


class Firecracker(Vmm):
    name, title = FIRECRACKER, "Firecracker"
    hands_changes_over = True

    @staticmethod
    def spawn(plan: Plan, jail: Jail, restoring: bool, cgroup: Cgroup, console: int) -> int:
        if restoring:
            jail.bind(plan.directory / memory.STACKED, memory.STACKED)
        command = [str(plan.kit / JAILER), "--id", jail.id, "--exec-file", str(plan.kit / FIRECRACKER)]
        command += ["--uid", str(jail.owner), "--gid", str(jail.owner), "--chroot-base-dir", str(jail.base)]
        return jail.run(
            [*command, "--", "--api-sock", "/" + _SOCKET.format(jail.id), "--level", "Error"],
            cgroup,
            console,
            enter=False,
        )

    @staticmethod
    def trial(kit: Path, initramfs: Path) -> list[str]:
        boot = {"kernel_image_path": str(kit / KERNEL), "initrd_path": str(initramfs), "boot_args": _ARGUMENTS}
        settings = {"boot-source": boot, "drives": [], "machine-config": {"vcpu_count": 1, "mem_size_mib": 192}}
        (file := initramfs.with_name("settings.json")).write_text(json.dumps(settings))
        return [str(kit / FIRECRACKER), "--no-api", "--config-file", str(file)]

    async def boot(self) -> None:
        plan, limiter = self._plan, self._rate_limiter()
        machine = {"vcpu_count": plan.cpus, "mem_size_mib": plan.ram >> 20, "track_dirty_pages": True}
        boot = {"kernel_image_path": f"/{KIT}/{KERNEL}", "initrd_path": f"/{INITRAMFS}", "boot_args": _ARGUMENTS}
        drives: dict[str, dict[str, Any]] = {IMAGE: {"is_read_only": True}, disk.NAME: {"is_read_only": False}}
        if version_of(plan.build) >= _DISCARDS:
            drives[disk.NAME]["discard"] = True
        hidden = [
            {"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": [{"register": "ecx", "bitmap": bits}]}
            for leaf, bits in _NESTING.items()
        ]
        await self._await_socket()
        await self._call("PUT", "machine-config", machine)
        await self._call("PUT", "cpu-config", {"cpuid_modifiers": hidden})
        await self._call("PUT", "boot-source", boot)
        for name, drive in drives.items():
            drive |= {"drive_id": name, "path_on_host": f"/{name}", "is_root_device": False, "rate_limiter": limiter}
            await self._call("PUT", f"drives/{name}", drive)
        interface = {"iface_id": "eth0", "host_dev_name": tap.NAME, "guest_mac": tap.GUEST_MAC}
        await self._call("PUT", "network-interfaces/eth0", interface)
        await self._call("PUT", "actions", {"action_type": "InstanceStart"})

    async def load(self) -> None:
        renamed = version_of(self._plan.build) >= _RENAMES_TRACKING
        backend = {"backend_type": "File", "backend_path": f"/{memory.STACKED}"}
        tracking = {"track_dirty_pages" if renamed else "enable_diff_snapshots": True}
        await self._await_socket()
        await self._call("PUT", "snapshot/load", {"snapshot_path": f"/{STATE}", "mem_backend": backend, **tracking})
        for name in (IMAGE, disk.NAME):  # A snapshot has the limits of the day that it was taken.
            await self._call("PATCH", f"drives/{name}", {"drive_id": name, "rate_limiter": self._rate_limiter()})
        await self.resume()

    async def pause(self) -> None:
        await self._call("PATCH", "vm", {"state": "Paused"})

    async def resume(self) -> None:
        try:
            await self._call("PATCH", "vm", {"state": "Resumed"})
        finally:  # The copy is in memory, which the guest may now need.
            with contextlib.suppress(FileNotFoundError), jail.opened(self._pid, _CHANGES, os.O_WRONLY) as changes:
                await asyncio.to_thread(os.ftruncate, changes, 0)

    async def save_devices(self, whole: bool) -> None:
        paths = {"snapshot_path": f"/{STATE}", "mem_file_path": f"/{_CHANGES}"}
        await self._call("PUT", "snapshot/create", {"snapshot_type": "Full" if whole else "Diff", **paths})

    def save_memory(self, whole: bool) -> None:
        with jail.opened(self._pid, _CHANGES, os.O_RDONLY) as changes:
            memory.add_layer(self._plan.directory, changes, self._plan.ram, None if whole else extents(changes))

    def _rate_limiter(self) -> dict[str, object]:
        rates = {"bandwidth": self._plan.settings.disk_rate, "ops": self._plan.settings.disk_operations}
        return {name: {"size": rate, "refill_time": 1000} for name, rate in rates.items()}

    async def _await_socket(self) -> None:
        """Its file is there a moment before it listens, so only a call can tell."""
        async for _ in attempts(_START_SECONDS, first=0.0005, longest=0.01):
            with contextlib.suppress(FileNotFoundError, ConnectionRefusedError):
                return await self._call("GET", "version", None)
            if not os.path.exists(f"/proc/{self._pid}/root"):
                break
        raise HostError("Firecracker did not start")

    async def _call(self, method: str, path: str, body: object) -> None:
        with jail.opened(self._pid, _SOCKET.format(self._plan.directory.name), os.O_PATH) as socket:
            connector = aiohttp.UnixConnector(f"/proc/self/fd/{socket}")
            try:
                async with (
                    aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session,
                    session.request(method, f"http://firecracker/{path}", json=body, allow_redirects=False) as reply,
                ):
                    if not reply.ok:
                        said = (await reply.content.read(_LONGEST_REPLY)).decode(errors="replace")
                        raise HostError(f"Firecracker refused {method} /{path}: {said}")
            except aiohttp.ClientConnectorError as error:
                raise error.os_error from None
            except aiohttp.ClientError as error:
                raise HostError(f"Firecracker did not answer {method} /{path}: {error}") from error
