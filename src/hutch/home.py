"""Where a daemon keeps its state. Clients need to know this too, to find its socket."""

import os
import socket
from pathlib import Path

from .models.errors import HostError

_LONGEST_SOCKET_PATH = 107


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.authority = path / "authority.pem"
        self.alive = path / "alive"
        self.backlog = path / "backlog"
        self.certificate = path / "certificate.pem"
        self.certificate_key = path / "certificate.key"
        self.config = path / "hutch.toml"
        self.database = path / "hutch.db"
        self.drained = path / "drained"
        self.key = path / "key"
        self.lock = path / "daemon.lock"
        self.log = path / "daemon.log"
        self.machines = path / "machines"
        self.network = path / "network"
        self.node = path / "node"
        self.parts = path / "parts"
        self.preview_port = path / "preview-port"
        self.snapshots = path / "snapshots"
        self.socket = path / "hutch.sock"
        self.spans = path / "spans"
        self.supervisor = path / "supervisor"
        self.tasks = path / "tasks"
        self.templates = path / "templates"
        self.workflows = path / "workflows.db"
        self.token = path / "token"
        self.volumes = path / "volumes"
        if len(os.fsencode(self.socket)) > _LONGEST_SOCKET_PATH:
            raise HostError(f"{self.socket} is too long a path for a Unix socket. Choose a shorter HUTCH_HOME.")

    def is_served(self) -> bool:
        """Whether a daemon is listening."""
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self.socket)) == 0

    @classmethod
    def from_environment(cls) -> Home:
        return cls(_directory("HUTCH_HOME", "/var/lib/hutch"))


def cache_directory() -> Path:
    return _directory("HUTCH_CACHE", "/var/cache/hutch")


def _directory(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or default).expanduser().resolve()
