"""A home's own copies of the files that its machines and snapshots depend on: root file systems and runtimes.

The cache will not do, since it may be emptied or rebuilt while a snapshot still needs what was in it.
"""

import asyncio
import contextlib
import os
import secrets
import shutil
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from .durable import flush

_DRAFT = ".draft-"


class Parts:
    """Each part is a file or a directory that never changes, with a name that starts with its kind."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._held: Counter[str] = Counter()
        directory.mkdir(mode=0o700, exist_ok=True)
        for draft in directory.glob(f"{_DRAFT}*"):
            _remove(draft)

    def __getitem__(self, name: str) -> Path:
        return self.directory / name

    def adopt(self, name: str, source: Path, *, immutable: bool) -> str:
        """Copies `source` unless the part is there. One that is `immutable` is linked instead, if it can be."""
        if not self[name].exists():
            draft = self.draft()
            copy = link_or_copy if immutable else shutil.copy2
            try:
                shutil.copytree(source, draft, copy_function=copy) if source.is_dir() else copy(source, draft)
                self.add(name, draft)
            finally:
                _remove(draft)
        return name

    def add(self, name: str, draft: Path) -> None:
        """A part that is already there stays: a snapshot restores only on the very same bytes."""
        for path in (draft, *draft.rglob("*")):
            flush(path)
        with contextlib.suppress(FileExistsError):
            draft.rename(self[name]) if draft.is_dir() else os.link(draft, self[name])
        flush(self.directory)

    def draft(self) -> Path:
        """A name for something that is no part, and that the next start removes."""
        return self[f"{_DRAFT}{secrets.token_hex(6)}"]

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[Path]:
        (scratch := self.draft()).mkdir()
        try:
            yield scratch
        finally:
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)

    @contextlib.contextmanager
    def holding(self, *names: str) -> Iterator[None]:
        """Keeps them from garbage collection."""
        self._held.update(names)
        try:
            yield
        finally:
            self._held -= Counter(names)

    async def remove(self, parts: list[Path]) -> None:
        """They have all lost their names by the first await. Freeing their blocks is what takes time."""
        async with self.workspace() as bin:
            for part in parts:
                part.rename(bin / part.name)

    def unheld(self) -> list[Path]:
        return [p for p in self.directory.iterdir() if p.name not in self._held and not p.name.startswith(_DRAFT)]


def link_or_copy(source: str | Path, destination: str | Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _remove(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
