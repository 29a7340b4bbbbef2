"""What all of a daemon's tasks share."""

import asyncio
from collections import defaultdict
from pathlib import Path
from urllib.parse import urlsplit

from ..host.circuit import Circuit
from ..host.keyring import Keyring
from ..sandboxes.background import Background
from ..sandboxes.service import Sandboxes
from ..store.backlog import Backlog
from ..telemetry.traces import Traces


class Facilities:
    """`changed` is set whenever a task that is waiting might be able to start."""

    def __init__(
        self, directory: Path, sandboxes: Sandboxes, keyring: Keyring, backlog: Backlog, traces: Traces
    ) -> None:
        self.backlog, self.traces = backlog, traces
        self.directory, self.sandboxes, self.keyring = directory, sandboxes, keyring
        self.settings = settings = sandboxes.config.tasks
        self.database, self.node = sandboxes.database, sandboxes.workshop.node
        self.background = Background()
        self.changed = asyncio.Event()
        # By the name of the image.
        self.layering: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._circuits: defaultdict[tuple[str, str], Circuit] = defaultdict(
            lambda: Circuit(settings.circuit_failures, settings.circuit_wait, self.changed.set)
        )

    def circuit(self, project: str, url: str) -> Circuit:
        """Each project has its own, since what a guest reports can open one."""
        return self._circuits[project, urlsplit(url).netloc.lower()]
