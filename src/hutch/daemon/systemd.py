"""What a daemon does when systemd has started it."""

import os
import socket

from ..home import Home


def mark_supervised(home: Home) -> None:
    """The unit's runtime directory lasts through its restarts. While it does, the CLI starts no daemon of its own."""
    if {"RUNTIME_DIRECTORY", "NOTIFY_SOCKET"} <= os.environ.keys() and not home.supervisor.exists():
        home.supervisor.unlink(missing_ok=True)
        home.supervisor.symlink_to(os.environ["RUNTIME_DIRECTORY"])


def say_ready() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)
