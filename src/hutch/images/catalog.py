"""The images that have names, and the root file systems that are derived from others."""

import asyncio
import contextlib
import posixpath
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, ValidationError

from ..guest.system import WORKSPACE
from ..host import config
from ..host.cache import content_key
from ..host.parts import Parts
from ..models.errors import BuildError, ConflictError, NotFoundError
from ..models.fields import MAX_BODY, Argument, Environment, GuestPath, User, explain
from ..models.records import ImageInfo
from ..store import images as stored
from ..store.database import Database
from . import base
from .assembler import Assembler, quietly

# Starts the name of the part that holds what a build's step changed.
STEP = "step"
_SUPERBLOCK_END = 4096


@dataclass(frozen=True)
class Settings:
    """What a command gets unless it says otherwise."""

    workdir: str
    user: str
    env: dict[str, str]


class Config(BaseModel):
    """What an image says of itself, and a Dockerfile inherits."""

    env: Environment = {}
    workdir: GuestPath | None = None
    user: User | None = None
    shell: Annotated[list[Argument], Field(min_length=1, max_length=64)] = ["/bin/sh", "-c"]

    @classmethod
    def checked(cls, **fields: object) -> Self:
        try:
            made = cls.model_validate({name: value for name, value in fields.items() if value})
        except ValidationError as error:
            raise BuildError(f"The image's settings cannot be used: {explain(error.errors())}") from None
        if len(made.model_dump_json()) > MAX_BODY:
            raise BuildError("The image's variables are too large.")
        return made

    @property
    def settings(self) -> Settings:
        return Settings(posixpath.join("/", self.workdir or WORKSPACE), self.user or "root", self.env)


class Image(stored.ImageRecord):
    @property
    def settings(self) -> Settings:
        return Settings(self.info.workdir, self.info.user, self.info.env)


class Images:
    """`changed` is awaited whenever a name has come, gone or moved. `check_quota` is for a project's further bytes."""

    def __init__(
        self,
        settings: config.Images,
        database: Database,
        parts: Parts,
        supplied: base.BaseImage,
        disk_spare: Callable[[], int],
        check_quota: Callable[[str, int], None],
    ) -> None:
        self.settings, self.parts, self._check_quota = settings, parts, check_quota
        self.changed: list[Callable[[], Awaitable[None]]] = []
        self.interpreter = f"{next((supplied.interpreter / 'lib').glob('python3.*')).name}-{base.RECIPE}"
        with supplied.rootfs.open("rb") as file:  # Each build has another UUID.
            rootfs = parts.adopt(rootfs_name(file.read(_SUPERBLOCK_END)), supplied.rootfs, immutable=True)
        self.assembler = Assembler(parts[rootfs], settings.max_size, disk_spare)
        self._base = self._describe("", base.NAME, rootfs, Config(workdir=WORKSPACE), "built in")
        self._base.info.created_at = datetime.fromtimestamp(parts[rootfs].stat().st_mtime, UTC)
        self._database = database
        self._named: dict[tuple[str, str], Image] = {}
        self._writing = asyncio.Lock()
        self._deriving: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    async def load(self) -> None:
        for record in await self._database.run(stored.everything):
            self._named[record.project, record.info.name] = Image(**vars(record))

    def get(self, project: str, name: str) -> Image | None:
        return self._base if name == base.NAME else self._named.get((project, name))

    def find(self, project: str, name: str) -> Image:
        if not (image := self.get(project, name)):
            tagged = [info.name for info in self.describe(project) if info.name.startswith(f"{name}:")]
            hint = f"Did you mean {tagged[0]!r}?" if tagged else f"To get it from a registry: hutch image pull {name}"
            raise NotFoundError(f"There is no image {name!r}. {hint}")
        return image

    def describe(self, project: str) -> list[ImageInfo]:
        """Newest first."""
        return [*(image.info for image in reversed(self._named.values()) if image.project == project), self._base.info]

    def size(self, project: str) -> int:
        return self._size(self._named, project)

    @staticmethod
    def _size(named: dict[tuple[str, str], Image], project: str) -> int:
        """One with several names counts once."""
        return sum({image.rootfs: image.info.size for image in named.values() if image.project == project}.values())

    def parts_in_use(self) -> set[str]:
        return {name for i in (self._base, *self._named.values()) for name in (i.rootfs, self.current_rootfs(i))}

    def check_name(self, name: str) -> None:
        if name == base.NAME:
            raise ConflictError(f"The image {base.NAME!r} is built in, and cannot be replaced or removed.")

    async def put(self, project: str, name: str, rootfs: str, made: Config, source: str) -> ImageInfo:
        """In place of any that has the name."""
        self.check_name(name)
        image = self._describe(project, name, rootfs, made, source)

        async def write() -> None:
            with self.parts.holding(rootfs):
                async with self._writing:
                    self._check_quota(
                        project, self._size({**self._named, (project, name): image}, project) - self.size(project)
                    )
                    await self._database.run(stored.replace, image)
                    self._named.pop((project, name), None)
                    self._named[project, name] = image
            await self._announce()

        await asyncio.shield(write())
        return image.info

    async def remove(self, project: str, name: str) -> None:
        """Sandboxes and snapshots that use it keep its files."""
        self.check_name(name)
        async with self._writing:
            if not self.get(project, name):
                raise NotFoundError(f"There is no image {name!r}.")
            await self._database.run(stored.remove, project, name)
            del self._named[project, name]
        await self._announce()

    def current_rootfs(self, image: Image) -> str:
        """The agent's code runs only on the Python of today's base image, so one with another needs deriving."""
        return image.rootfs if image.interpreter == self.interpreter else self.derived_name(image.rootfs, "")

    def derived_name(self, parent: str, change: str) -> str:
        return rootfs_name(parent, change, self.interpreter)

    @contextlib.asynccontextmanager
    async def derived(self, name: str, parent: str, delta: Path | None) -> AsyncIterator[None]:
        """Makes the part from its parent unless it is there, and holds it."""
        with self.parts.holding(name, parent):
            async with self._deriving.setdefault(name, asyncio.Lock()):
                if not self.parts[name].exists():
                    async with self.parts.workspace() as scratch:
                        steps = [{"action": "delta", "path": delta}] if delta else []
                        arguments = {"parent": self.parts[parent], "workdir": "/", "new_interpreter": True}
                        await self.assembler.do("assemble", scratch, quietly, image=name, steps=steps, **arguments)
                        await asyncio.to_thread(self.parts.add, name, scratch / name)
            yield

    async def check_delta(self, parent: str, delta: Path) -> None:
        await self.assembler.do("check", delta.parent, parent=self.parts[parent], delta=delta)

    def _describe(self, project: str, name: str, rootfs: str, made: Config, source: str) -> Image:
        size, id = self.parts[rootfs].stat().st_blocks * 512, content_key(rootfs, made.model_dump_json())
        info = ImageInfo(name, id, size, source, datetime.now(UTC), **vars(made.settings))
        return Image(info, project, rootfs, self.interpreter, made.model_dump())

    async def _announce(self) -> None:
        await asyncio.gather(*(listener() for listener in self.changed))


def rootfs_name(*ingredients: str | bytes) -> str:
    return f"rootfs-{content_key(*ingredients)}"
