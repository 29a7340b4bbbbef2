"""The runtimes by name: getting one ready on this host, and finding again the build that a guest needs."""

import platform
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..host.cache import Cache, content_key
from ..host.checksums import checksum
from ..host.config import Config, Runtimes
from ..host.parts import link_or_copy
from ..models.errors import ConflictError
from ..models.fields import RuntimeName
from .firecracker.install import find_firecracker, must_download
from .firecracker.vmm import Firecracker
from .gvisor.driver import Gvisor
from .gvisor.install import find_runsc
from .interface import Runtime
from .microvm import kvm
from .microvm.driver import MicroVm
from .microvm.kernel import guest_kernel
from .microvm.vmm import Vmm
from .qemu.install import find_qemu
from .qemu.vmm import Qemu

_VMMS: dict[str, type[Vmm]] = {"firecracker": Firecracker, "qemu": Qemu}
_FINDERS = {"firecracker": find_firecracker, "qemu": find_qemu}


@dataclass(frozen=True)
class Installed:
    """`program` is a file or a directory, and `key` is of its contents. `emulated` says why it does without KVM."""

    name: RuntimeName
    program: Path
    key: str
    build: str
    emulated: str = ""

    def __str__(self) -> str:
        return f"{self.name} {self.build}" + ", emulated" * bool(self.emulated)


def has_own_kernel(name: str) -> bool:
    return name in _VMMS


def install(name: RuntimeName, cache: Cache, config: Config) -> Installed:
    """Downloads whatever is missing. Raises ConflictError, with the reason, if it cannot work on this host."""
    if not has_own_kernel(name):
        program, build = find_runsc(cache, config.setup)
        return Installed(name, program, f"{program.name}-{checksum(program)[:16]}", build)
    if platform.machine() != "x86_64":
        raise ConflictError(f"The {name} runtime cannot work here: it needs an x86-64 host.")
    _refuse_without_kvm(name, config.runtimes, kvm.absent())
    if name == Firecracker.name and must_download(cache, config.setup):
        _refuse_without_kvm(name, config.runtimes, kvm.known_fault(cache, Qemu))
    kit, build = _kit(name, cache, config)
    _refuse_without_kvm(name, config.runtimes, fault := kvm.fault(cache, _VMMS[name], kit))
    return Installed(name, kit, kit.name, build, fault)


def try_kvm(cache: Cache, config: Config) -> str:
    """Boots a guest, whatever was found before. Returns why KVM does not work, or nothing."""
    if platform.machine() != "x86_64":
        return "microVMs need an x86-64 host"
    if kvm.absent():
        return kvm.absent()
    kvm.forget(cache)
    at_hand = config.runtimes.default == Firecracker.name and not must_download(cache, config.setup)
    name = Firecracker.name if at_hand else Qemu.name
    return kvm.fault(cache, _VMMS[name], _kit(name, cache, config)[0])


def open_runtime(name: str, program: Path, build: str, emulated: bool, settings: Runtimes) -> Runtime:
    """Saved state loads only in the build that wrote it."""
    return (
        MicroVm(_VMMS[name], program, build, emulated, settings)
        if has_own_kernel(name)
        else Gvisor(program, build, settings.start_timeout)
    )


def _refuse_without_kvm(name: str, settings: Runtimes, fault: str) -> None:
    if fault and not (name == Qemu.name and settings.emulation):
        advice = "If that has changed, `hutch doctor` tries again. The gvisor runtime needs none."
        if name == settings.default:
            advice += " It is the `default` under [runtimes] in hutch.toml, so the daemon cannot start."
        if name == Qemu.name:
            advice += " `emulation = true` under [runtimes] lets it run slowly, with no hardware isolation."
        raise ConflictError(f"The {name} runtime cannot work here, as it needs KVM: {fault}. {advice}")


def _kit(name: str, cache: Cache, config: Config) -> tuple[Path, str]:
    """The VMM and the kernel in one directory, named after their contents."""
    vmm, build = _FINDERS[name](cache, config.setup)
    sources = vmm, guest_kernel(cache, config.setup)
    key = content_key(*(checksum(path) for source in sources for path in sorted(source.rglob("*")) if path.is_file()))

    def gather(out: Path) -> None:
        for source in sources:
            shutil.copytree(source, out, copy_function=link_or_copy, dirs_exist_ok=True)

    return cache.entry(f"{name}-kit-{key}", gather), build
