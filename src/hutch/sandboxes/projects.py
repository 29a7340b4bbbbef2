"""Projects, which are all in memory, and their quotas."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime

from ..models.errors import NotFoundError, QuotaError, QuotaInUseError
from ..models.team import DEFAULT_PROJECT, IN_BYTES, ProjectInfo, Resource
from ..models.team_requests import SetProject
from ..models.units import format_size
from ..store import projects as stored
from ..store.database import Database


class Projects:
    """Each of the `meters` says how much of its resource a project has."""

    def __init__(self, database: Database) -> None:
        self.meters: dict[Resource, Callable[[str], float]] = {}
        self._database, self._writing = database, asyncio.Lock()
        self._all: dict[str, stored.ProjectRecord] = {}

    async def load(self) -> None:
        self._all = {each.name: each for each in await self._database.run(stored.everything)}
        if DEFAULT_PROJECT not in self._all:
            await self.set(DEFAULT_PROJECT, SetProject(private_networks=True))

    def names(self) -> list[str]:
        return sorted(self._all)

    def find(self, name: str) -> stored.ProjectRecord:
        if name not in self._all:
            raise NotFoundError(f"There is no project {name!r:.80}. `hutch project set` makes one.")
        return self._all[name]

    def describe(self, name: str) -> ProjectInfo:
        return ProjectInfo(**vars(self.find(name)), used={what: meter(name) for what, meter in self.meters.items()})

    async def set(self, name: str, request: SetProject) -> None:
        """A quota that is lowered takes nothing away. Must not be cancelled."""
        async with self._writing:
            record = self._all.get(name) or stored.ProjectRecord(name, {}, False, datetime.now(UTC))
            quotas = record.quotas | request.quotas.model_dump(exclude_unset=True)
            record = replace(record, quotas={what: most for what, most in quotas.items() if most is not None})  # type: ignore[misc]
            if request.private_networks is not None:
                record = replace(record, private_networks=request.private_networks)
            await self._database.run(stored.replace, record)
            self._all[name] = record

    def check(self, project: str, more: Mapping[Resource, float]) -> None:
        """There must be no await between this and whatever the meters then see."""
        quotas = self._all[project].quotas
        for what in (each for each in more if each in quotas and more[each] > 0):
            if (used := self.meters[what](project)) + more[what] > quotas[what] + 1e-9:
                show = format_size if what in IN_BYTES else "{:g}".format
                raise (QuotaError if more[what] > quotas[what] else QuotaInUseError)(
                    f"Project {project} has used {show(used)} of its quota of {show(quotas[what])} for {what}, "
                    f"and this needs {show(more[what])}."
                )
