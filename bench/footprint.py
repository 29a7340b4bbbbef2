"""Row 8: what an idle sandbox costs the host."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from hutch import Pools, Sandbox

from .baselines import PlainGvisor
from .daemon import daemon_pid
from .starts import destroy_all

_TARGET_MIB = 20
_IDLE_SECONDS = 20


def idle(plain: PlainGvisor, scale: int) -> Iterator[str]:
    count = 100 * scale
    Pools().set("base", 0)
    time.sleep(5)
    before = available()
    for _ in range(count):
        Sandbox.create().run(["/bin/true"])
    time.sleep(10)
    used = _cpu_seconds()
    time.sleep(_IDLE_SECONDS)
    share = (_cpu_seconds() - used) / _IDLE_SECONDS / count
    each = (before - available()) / count / (1 << 20)
    for sandbox in Sandbox.list():
        sandbox.pause()
    time.sleep(5)
    paused = (before - available()) / count / (1 << 20)
    destroy_all()
    verdict = "met" if each <= _TARGET_MIB else "MISSED"
    yield f"8. Host memory per idle sandbox, at {count}: {each:.1f} MiB, target {_TARGET_MIB} MiB, {verdict}"
    yield f"8. Host memory per paused sandbox: {paused:.1f} MiB"
    yield f"8. CPU per idle sandbox, the daemon's included: {share:.4%} of a core"


def available() -> int:
    """Counts all that a sandbox costs, in the kernel and the daemon too. Pages on per-CPU lists are free as well."""
    listed = sum(map(int, re.findall(r"count: +(\d+)", Path("/proc/zoneinfo").read_text()))) * 4096
    return (int(re.findall(r"MemAvailable: +(\d+)", Path("/proc/meminfo").read_text())[0]) << 10) + listed


def _cpu_seconds() -> float:
    """Of the daemon and all its descendants."""
    total, pending = 0, [daemon_pid()]
    while pending:
        for thread in Path(f"/proc/{pending.pop()}/task").iterdir():
            total += int((thread / "schedstat").read_text().split()[0])
            pending += map(int, (thread / "children").read_text().split())
    return total / 1e9
