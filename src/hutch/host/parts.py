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
    """Each part is a file that never changes, with a name that starts with its kind."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._held: Counter[str] = Counter()
        directory.mkdir(mode=0o700, exist_ok=True)
        for draft in directory.glob(f"{_DRAFT}*"):
            shutil.rmtree(draft) if draft.is_dir() else draft.unlink()

    def __getitem__(self, name: str) -> Path:
        return self.directory / name

    def adopt(self, name: str, source: Path, *, immutable: bool) -> str:
        """Copies `source` unless the part is there. One that is `immutable` is linked instead, if it can be."""
        if not self[name].exists():
            draft = self.draft()
            if immutable:
                with contextlib.suppress(OSError):
                    os.link(source, draft)
            try:
                self.add(name, draft if draft.exists() else Path(shutil.copy2(source, draft)))
            finally:
                draft.unlink(missing_ok=True)
        return name

    def add(self, name: str, draft: Path) -> None:
        """A part that is already there stays: a snapshot restores only on the very same bytes."""
        flush(draft)
        with contextlib.suppress(FileExistsError):
            os.link(draft, self[name])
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
