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
_DETACH = 2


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


def mount(
    source: str | None, target: Path, kind: str | None = None, options: str | None = None, flags: int = 0
) -> None:
    libc.call("mount", source, str(target), kind, flags, options)


def unmount(target: Path) -> None:
    libc.call("umount2", str(target), _DETACH)
