"""Things that can be rebuilt, named after what they are built from. Several homes may share them."""

import fcntl
import hashlib
import shutil
from collections.abc import Callable
from pathlib import Path

from .durable import flush


def content_key(*ingredients: str | bytes) -> str:
    return hashlib.sha256(repr(ingredients).encode()).hexdigest()[:16]


class Cache:
    def __init__(self, path: Path) -> None:
        self.path = path

    def entry(self, name: str, build: Callable[[Path], None]) -> Path:
        """A directory that `build` has filled. It appears only when it is complete and on disk."""
        entry = self.path / name
        if entry.exists():
            return entry
        self.path.mkdir(parents=True, exist_ok=True)
        with open(self.path / f".{name}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not entry.exists():
                draft = self.path / f".{name}.draft"
                shutil.rmtree(draft, ignore_errors=True)
                draft.mkdir()
                try:
                    build(draft)
                    for path in (draft, *draft.rglob("*")):
                        if not path.is_symlink():
                            flush(path)
                    draft.rename(entry)
                finally:
                    shutil.rmtree(draft, ignore_errors=True)
        return entry
