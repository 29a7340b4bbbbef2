"""Debian's kernel for guests, and what its initramfs is made of."""

import lzma
import re
import shutil
import struct
from collections.abc import Iterable
from compression import zstd
from pathlib import Path

from ...host import packages, programs
from ...host.cache import Cache, content_key
from ...host.config import Setup
from ...host.progress import step

KERNEL, BUSYBOX, MODULES = "vmlinux", "busybox", "modules"
_PACKAGE = "linux-image-cloud-amd64"
# The rest, FUSE and cgroups among it, is built in.
_WANTED = ("virtio_mmio", "virtio_blk", "virtio_net", "erofs", "overlay", "loop", "tcp_diag")
# What the modules' own lists leave out: EROFS asks for this algorithm by name.
_FIRST = ("crc32c_generic",)
# Of the boot protocol's header: how many sectors of set-up code follow the first, and where the kernel lies after them.
_HEADER = struct.Struct("<497xB86xII")


def guest_kernel(cache: Cache, setup: Setup) -> Path:
    """A directory with the kernel, a static busybox, and modules that load in the order of their names."""

    def build(out: Path) -> None:
        with step(f"downloading a guest kernel from Debian {packages.SUITE}"):
            files = unpack_kernel(setup, out / "scratch")
            (out / KERNEL).write_bytes(_uncompressed(next(files.glob("boot/vmlinuz-*")).read_bytes()))
            (files / "usr/bin/busybox").rename(out / BUSYBOX)
            (out / MODULES).mkdir()
            for number, (name, code) in enumerate(modules(files, (*_FIRST, *_WANTED)).items()):
                (out / MODULES / f"{number:02}-{name}.ko").write_bytes(code)
            shutil.rmtree(out / "scratch")

    return cache.entry(f"kernel-{content_key(packages.SUITE, *_FIRST, *_WANTED)}", build)


def unpack_kernel(setup: Setup, scratch: Path) -> Path:
    """The files of the current kernel's package, and of busybox's."""
    packages.require(packages.TO_DOWNLOAD)
    packages.unpack_debian_packages([_PACKAGE], setup.debian_mirror, pointer := scratch / "pointer")
    current = programs.run("dpkg-deb", "--field", next(pointer.glob("*.deb")), "Depends").split()[0]
    return packages.unpack_debian_packages([current, "busybox-static"], setup.debian_mirror, scratch / "kernel")


def modules(files: Path, names: Iterable[str]) -> dict[str, bytes]:
    """Each after those that it depends on. One that is built in is left out."""
    paths = {path.name.partition(".")[0].replace("-", "_"): path for path in files.rglob("*.ko.xz")}
    found: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in paths and name not in found:
            code = lzma.decompress(paths[name].read_bytes())
            for needed in re.findall(rb"\0depends=([^\0]*)", code)[0].decode().replace("-", "_").split(","):
                add(needed)
            found[name] = code

    for name in names:
        add(name)
    return found


def _uncompressed(image: bytes) -> bytes:
    """Firecracker boots nothing else before 1.17, and every boot is spared the unpacking."""
    sectors, start, length = _HEADER.unpack_from(image)
    return zstd.ZstdDecompressor().decompress(image[(sectors + 1) * 512 + start :][:length])
