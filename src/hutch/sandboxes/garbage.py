"""Removes snapshots whose time is up, and the files that nothing needs any more."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from ..host.disks import size_of
from ..images import base
from ..images.catalog import STEP, Images
from ..models.errors import HutchError
from ..models.records import LASTING_CAUSES, Collected
from ..telemetry.logs import log
from .adoption import ORPHAN_SECONDS
from .directory import Directory
from .origins import Origins
from .snapshots.catalog import Catalog
from .snapshots.snapshot import Snapshot
from .spares import Spares
from .templates import Templates
from .workshop import Workshop

_PERIOD_SECONDS, _RETRY_SECONDS = 3600, 5
_KINDS: dict[str, Literal["image", "runtime", "build step"]] = {"rootfs": "image", STEP: "build step"}


class Garbage:
    def __init__(
        self,
        workshop: Workshop,
        images: Images,
        snapshots: Catalog,
        origins: Origins,
        directory: Directory,
        spares: Spares,
        templates: Templates,
    ) -> None:
        self._templates = templates
        self._workshop, self._images, self._snapshots = workshop, images, snapshots
        self._origins, self._directory, self._spares = origins, directory, spares
        self._news = asyncio.Event()
        self._started = time.time()
        snapshots.changed.append(self._look_again)

    async def keep_collecting(self) -> None:
        """Every hour, and as soon as a snapshot's time to live ends."""
        next_round = 0.0
        while True:
            self._news.clear()
            try:
                if time.time() >= next_round:
                    await self.collect()
                    next_round = time.time() + _PERIOD_SECONDS
                elif expired := [snapshot for snapshot in self._snapshots if _expired(snapshot)]:
                    await self._snapshots.delete(expired)
            except (HutchError, OSError) as error:
                log.warning("cannot collect garbage", error=str(error))
                await asyncio.sleep(_RETRY_SECONDS)
            expiries = [s.info.expires_at.timestamp() for s in self._snapshots if s.info.expires_at]
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), max(min([next_round, *expiries]) - time.time(), 0.01))

    async def collect(self, dry_run: bool = False, all_steps: bool = False) -> list[Collected]:
        vault = self._snapshots.vault
        finished = [snapshot for snapshot in self._snapshots if _expired(snapshot) or self._ownerless(snapshot)]
        # Its record may come back from a backup, as an orphaned machine's may.
        strays = vault.strays(self._snapshots) if time.time() - self._started > ORPHAN_SECONDS else []
        found = [Collected("snapshot", snapshot.label, snapshot.info.size) for snapshot in finished]
        found += [Collected("snapshot", id, vault.size(id)) for id in strays]
        if not dry_run:
            await self._snapshots.delete(finished)
            await asyncio.gather(*map(vault.remove, strays))
        if vault.strays(self._snapshots) and not (dry_run and strays):
            return found  # There is no telling which parts they need.
        return found + await self.collect_parts(dry_run, all_steps, finished)

    async def collect_parts(
        self, dry_run: bool = False, all_steps: bool = False, ignoring: list[Snapshot] | None = None
    ) -> list[Collected]:
        images = set() if all_steps else self._needed([])
        found = [Collected("template", state.name, size_of(state)) for state in self._templates.stale(images)]
        if not dry_run:
            await self._spares.keep_only(self._needed([]), self._origins.of_image("", base.NAME).recipe)
            await self._snapshots.announce()
            await self._templates.keep_only(set() if all_steps else self._needed([]))
        needed, oldest = self._needed(ignoring or []), time.time() - self._images.settings.keep_build_steps

        def unwanted(part: Path) -> bool:
            if part.name.startswith(STEP):
                return all_steps or part.stat().st_mtime < oldest
            return part.name not in needed

        parts = list(filter(unwanted, self._workshop.parts.unheld()))
        found += [Collected(_KINDS.get(p.name.partition("-")[0], "runtime"), p.name, size_of(p)) for p in parts]
        if parts and not dry_run:
            await self._workshop.parts.remove(parts)
        return found

    def _needed(self, ignoring: list[Snapshot]) -> set[str]:
        recipes = [manifest.recipe for manifest in self._workshop.manifests.values() if manifest.project]
        needed = {*self._workshop.runtimes.parts_in_use, *self._images.parts_in_use()}
        for snapshot in self._snapshots:
            if snapshot in ignoring:
                continue
            if snapshot.contents.guest:
                recipes.append(snapshot.contents.recipe)
            else:
                needed.add(snapshot.contents.recipe.rootfs)
        return needed.union(*((recipe.rootfs, recipe.runtime) for recipe in recipes))

    def _ownerless(self, snapshot: Snapshot) -> bool:
        """An automatic one whose sandbox is done with it. Only a crash leaves those."""
        info = snapshot.info
        if info.taken_by in LASTING_CAUSES:
            return False
        owner = self._directory.get(info.sandbox)
        return not owner or (info.taken_by == "pause" and owner.record.paused_in != info.id)

    async def _look_again(self) -> None:
        self._news.set()


def _expired(snapshot: Snapshot) -> bool:
    return snapshot.info.expires_at is not None and snapshot.info.expires_at <= datetime.now(UTC)
