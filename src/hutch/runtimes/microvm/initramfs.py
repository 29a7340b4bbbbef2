"""The initramfs. It is made for each boot, from the agent that this daemon has, so it can never be stale."""

import shlex
import stat
import time
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path

from ...guest.system import PRIVATE
from ...images import interpreter
from ..interface import Launch
from . import tap
from .kernel import BUSYBOX, MODULES


def for_guest(kit: Path, launch: Launch) -> bytes:
    arguments, environment = interpreter.command(PRIVATE)
    environment |= launch.agent_environment | {"HUTCH_OWN_KERNEL": str(time.time_ns())}
    settings = {"address": tap.GUEST_ADDRESS, "gateway": tap.GATEWAY_ADDRESS, "mtu": tap.MTU}
    script = "".join(f"{name}={value}\n" for name, value in settings.items())
    script += f"set -- {shlex.join([*(f'{name}={value}' for name, value in environment.items())])}\n"
    script += f"agent={shlex.quote(' '.join(arguments))}\n"
    script += files(__package__).joinpath("init.sh").read_text()
    modules = {path.name: path.read_bytes() for path in (kit / MODULES).iterdir()}
    return running(kit, script, {"agent.zip": launch.agent, **modules})


def running(kit: Path, script: str, others: Mapping[str, bytes] = {}) -> bytes:
    """One whose init is that script."""
    entries = {"init": f"#!/{BUSYBOX} sh\n{script}".encode(), BUSYBOX: (kit / BUSYBOX).read_bytes(), **others}
    return b"".join(_entry(name, data) for name, data in (*entries.items(), ("TRAILER!!!", b"")))


def _entry(name: str, data: bytes) -> bytes:
    """In cpio's `newc` format."""
    fields = 0, stat.S_IFREG | 0o755, 0, 0, 1, 0, len(data), 0, 0, 0, 0, len(name) + 1, 0
    head = b"070701" + b"".join(b"%08x" % field for field in fields) + name.encode() + b"\0"
    return head + bytes(-len(head) % 4) + data + bytes(-len(data) % 4)
