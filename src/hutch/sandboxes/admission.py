"""Whether a project may have a new sandbox or image, as far as its quotas and the host's pressure go."""

import asyncio
import contextlib
from collections.abc import Iterator
from functools import partial
from ipaddress import ip_address

from ..models.errors import ForbiddenError
from ..models.records import SandboxInfo
from ..models.team import Resource
from ..network.egress.ranges import closed_range, plain
from ..store.sandboxes import SandboxRecord
from .directory import Directory
from .pressure import Pressure
from .projects import Projects

# Annotations. The first is for part of work that was let in earlier, and the second for a chore of Hutch's own.
UNDER_WAY, UNCOUNTED = "under_way", "uncounted"


class Admission:
    def __init__(self, projects: Projects, pressure: Pressure, directory: Directory) -> None:
        self.projects, self.pressure, self._directory = projects, pressure, directory
        self._returning: set[str] = set()
        for what in needs(0, 0, 0):
            projects.meters[what] = partial(self._used, what)

    def check(self, record: SandboxRecord) -> None:
        """There must be no await between this and the sandbox's entry in the directory."""
        info = record.info
        if UNDER_WAY not in record.annotations:
            self.pressure.check(info.disk, with_memory=False)  # For memory it may wait its turn.
        if UNCOUNTED not in record.annotations:
            self.projects.check(info.project, needs(info.cpus, info.memory, info.disk))

    @contextlib.contextmanager
    def reviving(self, record: SandboxRecord) -> Iterator[None]:
        """One that has failed gave up its place, and takes a new one."""
        if record.info.state == "failed":
            self.check(record)
            self._returning.add(record.info.id)
        try:
            yield
        finally:
            self._returning.discard(record.info.id)

    async def check_image(self, project: str, registry: str | None) -> None:
        self.pressure.check()
        if registry and not self.projects.find(project).private_networks:
            with contextlib.suppress(OSError):  # Only a proxy can look it up, or the pull says that nothing can.
                for *_, (address, *_) in await asyncio.get_running_loop().getaddrinfo(registry, None):
                    if closed := closed_range(plain(ip_address(address))):
                        raise ForbiddenError(f"{registry} is {closed[1]}, and project {project} may reach none.")

    def _used(self, what: Resource, project: str) -> float:
        return sum(1 if what == "sandboxes" else getattr(info, what) for info in self._counted(project))

    def _counted(self, project: str) -> Iterator[SandboxInfo]:
        """Paused ones too, so that a quota never keeps one from waking."""
        for sandbox in self._directory:
            info = sandbox.info
            alive = info.state != "failed" or info.id in self._returning
            if info.project == project and alive and UNCOUNTED not in sandbox.record.annotations:
                yield info


def needs(cpus: float, memory: int, disk: int) -> dict[Resource, float]:
    return {"sandboxes": 1, "cpus": cpus, "memory": memory, "disk": disk}
