"""Whether KVM works. Some hosts have /dev/kvm and yet run no stock kernel, so only a boot can tell."""

import contextlib
import os
import select
import subprocess
import tempfile
import time
from pathlib import Path

from ...host import programs
from ...host.cache import Cache
from ...host.processes import boot_id
from ...host.progress import step
from . import initramfs
from .vmm import Vmm

_SECONDS = 20
_SIGN = "hutch: this guest runs"


def absent() -> str:
    return "" if os.path.exists("/dev/kvm") else "there is no /dev/kvm"


def known_fault(cache: Cache, vmm: type[Vmm]) -> str:
    """Without a boot."""
    return verdict.read_text() if (verdict := _verdict(cache, vmm)).exists() else ""


def fault(cache: Cache, vmm: type[Vmm], kit: Path) -> str:
    """Why it does not work, or nothing. Each VMM has its own answer, which holds until the host reboots."""
    if not absent() and not _verdict(cache, vmm).exists():
        with step(f"booting a guest to see whether KVM works (at most {_SECONDS} s)"):
            found = _try_a_boot(vmm, kit)
        with tempfile.NamedTemporaryFile("w", dir=cache.path, delete=False) as draft:
            draft.write(found)
        os.rename(draft.name, _verdict(cache, vmm))
        return found
    return absent() or known_fault(cache, vmm)


def forget(cache: Cache) -> None:
    for verdict in cache.path.glob("kvm-*"):
        verdict.unlink(missing_ok=True)


def _verdict(cache: Cache, vmm: type[Vmm]) -> Path:
    return cache.path / f"kvm-{vmm.name}-{boot_id()}"


def _try_a_boot(vmm: type[Vmm], kit: Path) -> str:
    with contextlib.ExitStack() as undo:
        scratch = Path(undo.enter_context(tempfile.TemporaryDirectory()))
        (scratch / "initramfs").write_bytes(initramfs.running(kit, f"echo {_SIGN}; read -r _"))
        guest = subprocess.Popen(
            vmm.trial(kit, scratch / "initramfs"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=programs.CLEAN_ENVIRONMENT,
        )
        assert undo.enter_context(guest).stdout and guest.stdout
        undo.callback(guest.kill)
        said, deadline = b"", time.monotonic() + _SECONDS
        while _SIGN.encode() not in said:
            if not select.select([guest.stdout], [], [], max(deadline - time.monotonic(), 0))[0]:
                return f"/dev/kvm is there, but a guest on it did not boot within {_SECONDS} s"
            if not (more := os.read(guest.stdout.fileno(), 4096)):
                return f"a guest on /dev/kvm stopped: {said[-300:].decode(errors='replace').strip()}"
            said = said[-4096:] + more
    return ""
