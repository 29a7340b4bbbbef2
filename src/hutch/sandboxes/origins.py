"""Turns the names of images and snapshots into what machines start from."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial
from typing import cast

from ..host.cache import content_key
from ..host.config import Limits
from ..images.catalog import Image, Images, Settings
from ..models.errors import ConflictError, HutchError, InvalidError, NotFoundError
from ..models.fields import RuntimeName
from ..models.references import image_name
from .machine import limits_of
from .origin import Origin, Recipe
from .snapshots.catalog import Catalog
from .snapshots.snapshot import DELTA, Snapshot
from .workshop import Workshop

# Starts the key of a snapshot's pool, as it starts no image's name.
SNAPSHOT_MARK = "@"


class Origins:
    def __init__(self, workshop: Workshop, images: Images, snapshots: Catalog) -> None:
        self._workshop, self._images, self._snapshots = workshop, images, snapshots

    def of_image(self, project: str, name: str) -> Origin:
        image = self._images.find(project, name)
        recipe = self.recipe(self._images.current_rootfs(image), image.settings)
        return Origin(image.info.name, recipe, self.edition(recipe), partial(self._image_opened, image))

    def of_snapshot(self, snapshot: Snapshot) -> Origin:
        info, contents = snapshot.info, snapshot.contents
        if contents.guest:
            opened = partial(self._snapshots.opened, snapshot)
            state = self._snapshots.vault.state(snapshot.info.id)
            edition = "" if contents.recipe.volumes else info.id
            return Origin(info.image, contents.recipe, edition, opened, info, {}, state, contents.guest, contents.reach)
        runtimes, rootfs = self._workshop.runtimes, self.rootfs_of_files(snapshot)
        recipe = runtimes.recipe(runtimes.if_ready(info.runtime), rootfs, contents.recipe.settings, limits_of(info))
        edition = self.edition(recipe)
        opened = partial(self._files_opened, snapshot)
        return Origin(info.image, recipe, edition, opened, info, contents.env, reach=contents.reach)

    def of_pool(self, project: str, key: str) -> Origin:
        if not key.startswith(SNAPSHOT_MARK):
            return self.of_image(project, key)
        if not (origin := self.of_snapshot(self._snapshots.find(project, key[1:], prefix=False))).edition:
            raise ConflictError(f"Snapshot {key[1:]} has volumes, and so cannot have a pool.")
        return origin

    async def prepare_pool(self, project: str, key: str) -> None:
        """Gets the runtime of its snapshot ready."""
        with contextlib.suppress(HutchError):
            if (origin := self.of_pool(project, key)).snapshot:
                await self.fitted(origin, origin.snapshot.runtime, limits_of(origin.snapshot))

    def pool_key(self, project: str, reference: str) -> str:
        """A pool that was set by a name follows that name."""
        keys = []
        with contextlib.suppress(NotFoundError, InvalidError):
            keys.append(self._images.find(project, image_name(reference)).info.name)
        with contextlib.suppress(NotFoundError):
            info = self._snapshots.find(project, reference).info
            keys.append(SNAPSHOT_MARK + (reference if reference == info.name else info.id))
        if not keys:
            raise NotFoundError(f"There is no image or snapshot {reference!r:.80}.")
        if len(keys) > 1:
            hint = f"Write {reference}:latest for the image, or the snapshot's id."
            raise ConflictError(f"Both an image and a snapshot are called {reference!r}. {hint}")
        self.of_pool(project, keys[0])
        return keys[0]

    def recipe(self, rootfs: str, settings: Settings, limits: Limits | None = None) -> Recipe:
        """On the default runtime."""
        runtimes = self._workshop.runtimes
        return runtimes.recipe(runtimes.default, rootfs, settings, limits or self._workshop.limits)

    async def fitted(self, origin: Origin, runtime: str, limits: Limits) -> Origin:
        """For that runtime and those limits. A saved guest goes on as it was."""
        runtimes, before = self._workshop.runtimes, origin.recipe
        if origin.guest or (runtime == before.kind and not before.shape):
            return origin
        recipe = runtimes.recipe(
            await runtimes.ready(cast(RuntimeName, runtime)), before.rootfs, before.settings, limits
        )
        recipe.volumes = before.volumes
        return replace(origin, recipe=recipe, edition=origin.edition and self.edition(recipe))

    def edition(self, recipe: Recipe) -> str:
        return content_key(recipe.model_dump_json(), self._workshop.agent_key)

    def rootfs_of_files(self, snapshot: Snapshot) -> str:
        return self._images.derived_name(snapshot.contents.recipe.rootfs, snapshot.info.id)

    @contextlib.asynccontextmanager
    async def _image_opened(self, image: Image) -> AsyncIterator[None]:
        async with self._images.derived(self._images.current_rootfs(image), image.rootfs, None):
            yield

    @contextlib.asynccontextmanager
    async def _files_opened(self, snapshot: Snapshot) -> AsyncIterator[None]:
        """The files become an image the first time that they are wanted."""
        delta = self._snapshots.vault.state(snapshot.info.id) / DELTA
        async with (
            self._snapshots.opened(snapshot),
            self._images.derived(self.rootfs_of_files(snapshot), snapshot.contents.recipe.rootfs, delta),
        ):
            yield
