"""Namespaces and mounts. Linux applies these to one thread, so the rest of the daemon stays where it is."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ..guest import libc

MOUNT, NETWORK = os.CLONE_NEWNS, os.CLONE_NEWNET
BIND = 0x1000
_RECURSIVELY_PRIVATE = 0x4000 | 0x40000
_REMOUNT_READ_ONLY, _NOSUID_NODEV = 32 | 1, 2 | 4
_DETACH = 2
_PIVOT_ROOT = 155  # On x86-64, the only hosts of microVMs.


async def in_new_thread[R](work: Callable[[], R]) -> R:
    """Runs `work` on a thread that ends with it, so it may leave the thread in any namespace."""
    thread = ThreadPoolExecutor(1)
    try:
        return await asyncio.get_running_loop().run_in_executor(thread, work)
    finally:
        thread.shutdown(wait=False)


def unshare(kind: int) -> None:
    os.unshare(kind)
    if kind == MOUNT:
        mount(None, Path("/"), flags=_RECURSIVELY_PRIVATE)


def enter_network(namespace: int) -> None:
    os.setns(namespace, NETWORK)


def pivot_root(directory: Path) -> None:
    """Makes that mount the root, and lets go of all the others."""
    os.chdir(directory)
    libc.call("syscall", _PIVOT_ROOT, ".", ".")
    unmount(Path("."))
    os.chdir("/")


def bind(source: Path, target: Path, *, writable: bool) -> None:
    mount(str(source), target, flags=BIND)
    if not writable:
        mount(None, target, flags=BIND | _REMOUNT_READ_ONLY | os.statvfs(target).f_flag & _NOSUID_NODEV)


def mount(
    source: str | None, target: Path, kind: str | None = None, options: str | None = None, flags: int = 0
) -> None:
    libc.call("mount", source, str(target), kind, flags, options)


def unmount(target: Path) -> None:
    libc.call("umount2", str(target), _DETACH)
