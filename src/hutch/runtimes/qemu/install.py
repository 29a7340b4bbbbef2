"""Finds a QEMU that is new enough, or gets Debian's, and packs it with all that it loads.

So it runs in a jail with nothing of the host's, and a snapshot keeps its own build whatever is upgraded.
"""

import re
import shutil
from pathlib import Path

from ...host import packages, programs
from ...host.cache import Cache
from ...host.checksums import checksum
from ...host.config import Setup
from ...host.progress import step
from ...models.errors import HostError
from ..interface import version_of

OLDEST = (7, 2)
# Before this, QEMU wants to be able to write to the file behind a guest's memory, so guests cannot share one.
SHARES_MEMORY = (8, 2)
_NAME = "qemu-system-x86_64"
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
_FIRMWARE = ("qboot.rom", "pvh.bin", "kvmvapic.bin")


def find_qemu(cache: Cache, setup: Setup) -> tuple[Path, str]:
    """Its directory and build. The owner's own comes first."""
    if own := setup.qemu or programs.find(_NAME):
        if version_of(build := _build_of([own])) >= (OLDEST if setup.qemu else SHARES_MEMORY):
            return cache.entry(f"qemu-{checksum(Path(own))[:16]}", lambda out: _pack_own(own, out)), build
        if setup.qemu:
            raise HostError(f"{own} is version {build}, and Hutch needs {OLDEST[0]}.{OLDEST[1]} or later.")

    def download(out: Path) -> None:
        packages.require(packages.TO_DOWNLOAD)
        with step(f"downloading QEMU from Debian {packages.SUITE}"):
            root = packages.unpack_debian_packages(["qemu-system-x86"], setup.debian_mirror, out / "debs", whole=True)
            loader = [f"{root}/{_LIBRARIES}/ld-linux-x86-64.so.2", "--library-path", f"{root}/{_LIBRARIES}"]
            _pack(loader, root / "usr/bin" / _NAME, [root / "usr/share/qemu"], out)
            shutil.rmtree(out / "debs")

    found = cache.entry(f"qemu-{packages.SUITE}", download)
    return found, _build_of(command(found))


def command(directory: str | Path) -> list[str]:
    loader = [f"{directory}/loader", "--inhibit-cache", "--library-path", f"{directory}/lib"]
    return [*loader, f"{directory}/qemu", "-L", f"{directory}/firmware"]


def _pack_own(program: str, out: Path) -> None:
    firmware = [Path(line) for line in programs.run(program, "-L", "help").splitlines()]
    _pack(["/lib64/ld-linux-x86-64.so.2"], Path(program).resolve(), firmware, out)
    # Some builds have their emulator as a module, which is then found through QEMU_MODULE_DIR.
    for module in Path("/usr").glob("lib*/**/qemu*/accel-tcg-x86_64.so"):
        shutil.copy(module, out)


def _pack(loader: list[str], program: Path, firmware: list[Path], out: Path) -> None:
    for directory in ("lib", "firmware"):
        (out / directory).mkdir()
    shutil.copy(loader[0], out / "loader")
    shutil.copy(program, out / "qemu")
    for library in re.findall(r"=> (/\S+)", programs.run(*loader, "--list", program)):
        shutil.copy(library, out / "lib")
    for name in _FIRMWARE:
        if not (found := [directory / name for directory in firmware if (directory / name).exists()]):
            raise HostError(f"{program} has no {name} among its firmware.")
        shutil.copy(found[0], out / "firmware")


def _build_of(command: list[str]) -> str:
    found = re.search(r"version (\d+\.\d+\.\d+)", programs.run(*command, "--version"))
    return found[1] if found else "0"
