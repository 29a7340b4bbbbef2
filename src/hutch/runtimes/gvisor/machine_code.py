"""Mends the faults in Debian's x86-64 build that harm the guest's programs, and that no setting avoids."""

import platform
import shutil
from pathlib import Path

from ...host.cache import Cache, content_key
from ...host.checksums import checksum
from ...models.errors import HostError

# Each makes one value a constant 1, and fits the builds of bookworm-backports, trixie and sid alike.
_PATCHES = {
    # An image's pages get only the access that was asked for, and fetching the second half of an instruction that
    # lies across two of them passes for a read. So the program gets SIGSEGV, most often after a snapshot, which drops
    # its pages. In erofs's Translate, `Perms.Execute = at.Execute` becomes `= true`. See gVisor's commit 86ceb5c26.
    "48894820 0fb6542450 885028 0fb6542451 885029 {} 88502a": ("0fb6542452", "ba01000000"),
    # A thread that is stopped after a page fault, as for a snapshot, may go on with stale vector registers. In
    # systrap's signal handler, `fpstate_changed = 0` becomes `= 1`. See gVisor's commit 7ce444ae0.
    "48c785000e0000 {}": ("00000000", "01000000"),
}
# Go preempts a thread with a signal. At the limit of a version 1 memory cgroup the kernel has no page for that
# signal's frame, and sends SIGSEGV instead. runsc clears the sandbox's environment, so the setting that turns this off
# takes the place of two for Windows in the built-in GODEBUG. The build of bookworm-backports has none.
_FOR_WINDOWS = b"winreadlinkvolume=0,winsymlink=0"
_NO_SIGNALS = b"asyncpreemptoff=1".ljust(len(_FOR_WINDOWS), b",")


def mended(runsc: Path, cache: Cache) -> Path:
    if platform.machine() != "x86_64":
        return runsc

    def mend(out: Path) -> None:
        code = runsc.read_bytes()
        for place, values in _PATCHES.items():
            faulty, right = (bytes.fromhex(place.format(value)) for value in values)
            if code.count(faulty) != 1:
                raise HostError(
                    f"{runsc} has faults that crash programs, and cannot be mended. "
                    "Put the current runsc from gvisor.dev in /usr/local/bin."
                )
            code = code.replace(faulty, right)
        (out / "runsc").write_bytes(code.replace(_FOR_WINDOWS, _NO_SIGNALS))
        shutil.copymode(runsc, out / "runsc")

    return cache.entry(f"runsc-mended-{content_key(checksum(runsc), repr([_PATCHES, _NO_SIGNALS]))}", mend) / "runsc"
