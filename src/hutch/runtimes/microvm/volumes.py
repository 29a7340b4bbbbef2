"""Starts the servers of a guest's volumes, in its machine's cgroup and on its side of the link."""

import socket
import subprocess
import sys
from collections.abc import Sequence

from ... import volumes
from ...host import namespaces, programs
from ..interface import Launch
from .tap import GATEWAY_ADDRESS

_FIRST_PORT = 2049


def servers(paths: Sequence[str]) -> dict[str, tuple[str, int]]:
    """Where the guest finds each."""
    return {path: (GATEWAY_ADDRESS, _FIRST_PORT + number) for number, path in enumerate(sorted(paths))}


def serve(launch: Launch, console: int) -> None:
    """Call it on a new thread."""
    namespaces.enter_network(launch.network_namespace)
    addresses = servers([share.path for share in launch.shares])
    with open("/proc/thread-self/ns/mnt") as hosts_mounts:
        for number, share in enumerate(launch.shares):
            namespaces.unshare(namespaces.MOUNT)
            directory = share.mount(launch.directory / f"volume{number}")
            with socket.create_server(addresses[share.path]) as listener:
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
            namespaces.enter_mounts(hosts_mounts.fileno())
