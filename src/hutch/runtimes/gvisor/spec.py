"""The OCI description of a sandbox. Unless it has volumes, gVisor starts no file server for it."""

import os
from pathlib import Path
from typing import Any

from ...guest.system import PRIVATE
from ...images import interpreter
from ..interface import Launch

# Docker's set without raw sockets and device nodes, and two that the agent keeps from its children.
# They count inside gVisor only.
_CAPABILITIES = [
    f"CAP_{name}"
    for name in (
        *("AUDIT_WRITE", "CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "KILL", "NET_BIND_SERVICE"),
        *("SETFCAP", "SETGID", "SETPCAP", "SETUID", "SYS_CHROOT", "SYS_ADMIN", "SYS_RESOURCE"),
    )
]
DISK = "disk"
_OPEN_FILES = 65536
# When the whole host runs out of memory, its kernel should take a sandbox before anything else.
_OOM_SCORE = 500


def describe(launch: Launch, sources: list[Path]) -> dict[str, Any]:
    """`sources` are where its shares are on the host."""
    arguments, environment = interpreter.command(PRIVATE)
    return {
        "ociVersion": "1.0.2",
        "process": {
            "user": {"uid": 0, "gid": 0},
            "args": [*arguments, "/proc/self/fd/0"],
            "env": [f"{name}={value}" for name, value in (environment | launch.agent_environment).items()],
            "cwd": "/",
            "capabilities": dict.fromkeys(("bounding", "effective", "permitted"), _CAPABILITIES),
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": _OPEN_FILES, "hard": _OPEN_FILES}],
            "oomScoreAdj": _OOM_SCORE,
        },
        # runsc wants a directory here, though the annotations replace it.
        "root": {"path": str(launch.directory / DISK)},
        "mounts": [
            {"type": "bind", "source": str(source), "destination": s.path, "options": ["ro" if s.read_only else "rw"]}
            for s, source in zip(launch.shares, sources, strict=True)
        ],
        "annotations": {
            "dev.gvisor.spec.rootfs.type": "erofs",
            "dev.gvisor.spec.rootfs.source": str(launch.rootfs),
            # The same for every machine, since newer builds refuse to restore under another annotation.
            "dev.gvisor.spec.rootfs.overlay": f"dir=/proc/self/cwd/{DISK}",
        },
        "linux": {
            "namespaces": [
                *({"type": kind} for kind in ("pid", "mount", "ipc", "uts")),
                {"type": "network", "path": f"/proc/{os.getpid()}/fd/{launch.network_namespace}"},
            ]
        },
    }
