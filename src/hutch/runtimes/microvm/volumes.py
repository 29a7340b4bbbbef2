"""Starts the servers of a guest's volumes, in its machine's cgroup and on its side of the link."""

import os
import socket
import subprocess
import sys
from collections.abc import Sequence
from functools import partial

from ... import volumes
from ...host import namespaces, programs
from ..interface import Launch, Share
from .tap import GATEWAY_ADDRESS

_FIRST_PORT = 2049


def servers(paths: Sequence[str]) -> dict[str, tuple[str, int]]:
    """Where the guest finds each."""
    return {path: (GATEWAY_ADDRESS, _FIRST_PORT + number) for number, path in enumerate(sorted(paths))}


async def serve(launch: Launch, console: int) -> None:
    addresses = servers([share.path for share in launch.shares])
    for share in launch.shares:
        await namespaces.in_new_thread(partial(_start, launch, share, addresses[share.path], console))


def _start(launch: Launch, share: Share, address: tuple[str, int], console: int) -> None:
    namespaces.enter_network(launch.network_namespace)
    namespaces.unshare(namespaces.MOUNT)
    directory = share.mount(launch.directory / f"volume{address[1]}")
    os.unshare(os.CLONE_NEWPID)
    with socket.create_server(address) as listener:
        arguments = [str(listener.fileno()), str(directory), "ro" if share.read_only else "rw"]
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{volumes.__name__}.server", *arguments, *launch.cgroup.entrances()],
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            cwd="/",
            env=programs.CLEAN_ENVIRONMENT,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    server.returncode = 0  # It ends with the cgroup, and is reaped with the other strays.
