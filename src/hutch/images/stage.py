"""The file system of one stage of a build. Its steps are put off until something needs their result."""

from pathlib import Path

from ..host.cache import content_key
from .assembler import Assembler
from .catalog import Config


class Stage:
    """`key` stands for its files as they will be, and `args` are its build arguments."""

    def __init__(self, assembler: Assembler, file: Path, parent: Stage | Path | None, key: str, config: Config) -> None:
        self.key, self.config = key, config
        self.args: dict[str, str] = {}
        self._assembler, self._file, self._parent = assembler, file, parent
        self._steps: list[dict[str, object]] = []

    def add(self, step: dict[str, object], *identity: object) -> None:
        """The step is one of `assembly`'s. Its `source` may be another stage."""
        self._steps.append(step)
        self.key = content_key(self.key, repr(identity))

    async def as_source(self) -> Path:
        """Its files, to be read."""
        if self._steps or self._file.exists() or not self._parent:
            return await self.assemble()
        return self._parent if isinstance(self._parent, Path) else await self._parent.as_source()

    async def assemble(self, workdir: str | None = "/") -> Path:
        """Its files in a file of its own. With a `workdir`, which is made if it is missing, they are fit to boot."""
        if self._steps or not self._file.exists():
            parent = None if self._file.exists() else self._parent
            steps = [{name: await _path(value) for name, value in step.items()} for step in self._steps]
            await self._assembler.do(
                "assemble",
                self._file.parent,
                image=self._file,
                parent=await _path(parent),
                steps=steps,
                workdir=workdir,
                new_interpreter=False,
            )
            self._steps.clear()
        return self._file


async def _path(value: object) -> object:
    return await value.as_source() if isinstance(value, Stage) else value
