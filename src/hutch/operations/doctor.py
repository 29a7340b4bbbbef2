"""Checks a host by doing what Hutch does, in a scratch home that no daemon's state is part of."""

import contextlib
import os
import platform
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Literal

from ..home import Home
from ..host import namespaces, packages
from ..host.cache import Cache
from ..host.cgroup_tree import CgroupTree
from ..host.cgroups import open_cgroup
from ..host.config import DEFAULT_PORT, Config, load_config
from ..host.disks import DiskMaker, Quota
from ..host.ports import listen_on_tcp, url_of
from ..models.errors import HostError, HutchError
from ..models.requests import CreateSandbox, StartProcess
from ..models.team import DEFAULT_PROJECT
from ..models.units import format_size
from ..network.hub import Hub
from ..runtimes.catalog import Installed, try_kvm
from ..sandboxes import processes
from ..sandboxes.service import open_sandboxes
from ..sandboxes.workshop import Supplies

OLDEST_KERNEL = (5, 14)
_STALE_RUNTIME_DAYS = 180
_MODULES = "veth tun nft_tproxy nft_dup_ipv4 nft_fib_ipv4 nft_reject_ipv4"
_IN_A_CONTAINER = "Hutch needs a whole machine or a VM; an unprivileged container is not enough."


@dataclass
class Finding:
    check: str
    outcome: Literal["ok", "warning", "failed"] = "ok"
    detail: str = ""
    fix: str | None = None


class Doctor:
    def __init__(self, home: Home, cache: Cache) -> None:
        self.findings: list[Finding] = []
        self._home, self._cache = home, cache

    @property
    def healthy(self) -> bool:
        return all(finding.outcome != "failed" for finding in self.findings)

    async def examine(self) -> None:
        with self._check("root", "Run Hutch as root, or through sudo.") as finding:
            if os.geteuid():
                raise HostError("not running as root")
        if not self.healthy:
            return
        with self._check("kernel", "Upgrade the host's kernel.") as finding:
            finding.detail = platform.release()
            if tuple(map(int, re.findall(r"\d+", finding.detail)[:2])) < OLDEST_KERNEL:
                raise HostError(f"{finding.detail} is older than {'.'.join(map(str, OLDEST_KERNEL))}")
        config = Config()
        with self._check("settings", "Correct the file; docs/configuration.md lists its keys.") as finding:
            config = load_config(self._home)
            finding.detail = str(self._home.config) if self._home.config.exists() else "defaults"
        with self._check("programs", "Install them with the host's package manager."):
            packages.require(packages.TO_RUN)
        with self._check("home", "Point HUTCH_HOME at a writable directory on a local file system.") as finding:
            self._home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self._home.path).close()
            finding.detail = str(self._home.path)
        if self.findings[-1].outcome == "ok":
            with tempfile.TemporaryDirectory(dir=self._home.path, prefix="dr") as scratch:
                await self._examine_resources(Path(scratch), config)

    async def _examine_resources(self, scratch: Path, config: Config) -> None:
        with self._check("cgroups", f"Mount the cpu, memory and pids controllers. {_IN_A_CONTAINER}") as finding:
            finding.detail = await _try_cgroups(f"hutch-{scratch.name}")
        with self._check("network", f"Load the modules: `modprobe -a {_MODULES}`. {_IN_A_CONTAINER}"):
            await _try_network(scratch)
        with self._check("disks", "Load the loop and ext4 modules, and keep HUTCH_HOME on ext4, XFS or Btrfs."):
            await namespaces.in_new_thread(partial(_try_disk, scratch))
        with self._check("port", "Choose another with HUTCH_PORT, or `port` under [server].") as finding:
            self._try_port(config, finding)
        if self.healthy:
            self._try_kvm(config)
        supplies = None
        with self._check("runtime", "See [runtimes] in hutch.toml, and the mirrors under [setup].") as finding:
            supplies = Supplies.gather(self._cache, config)
            finding.detail, finding.fix = str(supplies.runtime), _advice_on(supplies.runtime)
            finding.outcome = "warning" if finding.fix else "ok"
        if supplies and self.healthy:
            fix = "Make room or lower [capacity]'s reserves, and allow root user namespaces and ptrace."
            with self._check("sandbox", fix) as finding:
                finding.detail = await _try_sandbox(scratch, config, supplies)

    def _try_kvm(self, config: Config) -> None:
        with self._check("kvm", "Check that the Debian mirror can be reached.") as finding:
            try:
                finding.detail = _kvm_verdict(try_kvm(self._cache, config), config)
            except HutchError as error:
                finding.outcome, finding.detail = "warning", f"not tried: {error}"

    def _try_port(self, config: Config, finding: Finding) -> None:
        if self._home.is_served():
            finding.detail = "the daemon is running; `hutch status` shows its address"
        elif listener := listen_on_tcp(config.server):
            with listener:
                finding.detail = url_of(listener)
        else:
            finding.outcome, finding.detail = "warning", f"{DEFAULT_PORT} is taken, so only the socket will be served"

    @contextlib.contextmanager
    def _check(self, name: str, fix: str) -> Iterator[Finding]:
        self.findings.append(finding := Finding(name, fix=fix))
        try:
            yield finding
        except (OSError, HutchError) as error:
            finding.outcome, finding.detail = "failed", str(error)
        if finding.outcome == "ok":
            finding.fix = None


def _kvm_verdict(fault: str, config: Config) -> str:
    if not fault:
        return "works: a guest booted on it, so firecracker and qemu can be used"
    qemu = "is emulated" if config.runtimes.emulation else "too, unless `emulation` is on"
    return f"not needed by gvisor, and does not work: {fault}. So firecracker is refused, and qemu {qemu}"


def _advice_on(runtime: Installed) -> str | None:
    if runtime.emulated:
        return "Emulation is slow, and is no hardware isolation. In production, use a host with KVM, or gvisor."
    if runtime.name == "gvisor":
        built = datetime.strptime(runtime.build[:8], "%Y%m%d").replace(tzinfo=UTC)
        if (datetime.now(UTC) - built).days > _STALE_RUNTIME_DAYS:
            return "In production, put the current runsc from gvisor.dev in /usr/local/bin."
    return None


async def _try_cgroups(name: str) -> str:
    with contextlib.closing(tree := CgroupTree(name)):
        cgroup = open_cgroup(tree.version, tree.paths_for("doctor"))
        try:
            cgroup.create()
            cgroup.limit_cpu(1)
            cgroup.limit_memory(1 << 30)
            cgroup.limit_tasks(100)
        finally:
            await cgroup.remove()
    return f"version {tree.version}"


async def _try_network(scratch: Path) -> None:
    with contextlib.closing(hub := await Hub.open(scratch / "network")):
        os.close(await namespaces.in_new_thread(partial(hub.plug_in, hub.reserve("doctor"))))
        with contextlib.ExitStack() as undo:
            hub.open_taps(undo)


def _try_disk(scratch: Path) -> None:
    namespaces.unshare(namespaces.MOUNT)
    (target := scratch / "disk").mkdir()
    disks = DiskMaker(scratch)
    with contextlib.closing(Quota(disks.mount_new(target), disks.blocks)) as quota:
        quota.set(1 << 20)
    try:
        (target / "fits").write_bytes(bytes(1 << 10))
        with contextlib.suppress(OSError):
            (target / "too large").write_bytes(bytes(2 << 20))
            raise HostError("a disk took more than its limit")
    finally:
        namespaces.unmount(target)


async def _try_sandbox(scratch: Path, config: Config, supplies: Supplies) -> str:
    config.pool.size = config.pool.spares = 0
    async with open_sandboxes(Home(scratch), config, supplies) as sandboxes:
        sandbox, _ = await sandboxes.lifecycle.create(DEFAULT_PROJECT, CreateSandbox(), None)
        try:
            await sandboxes.pauses.pause(sandbox, "request")
            await sandboxes.pauses.resume(sandbox)
            process = await processes.start(sandbox, StartProcess(command=["python3", "-V"]))
            if (await processes.describe(sandbox, process.id, 10)).exit_code != 0:
                raise HostError("a command in the sandbox failed")
        finally:
            await sandboxes.lifecycle.destroy(sandbox)
        memory, disk = sandboxes.capacity.memory()[1], sandboxes.capacity.disk_available()
        return f"paused, resumed, ran a command; free: {format_size(memory)} of memory, {format_size(disk)} of disk"
