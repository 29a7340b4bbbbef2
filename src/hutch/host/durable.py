"""Files that must survive a power cut."""

import os
from collections.abc import Callable
from pathlib import Path


def flush(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def write_durably(path: Path, line: str) -> None:
    """For its owner's eyes only."""
    draft = path.with_suffix(".new")
    draft.touch(0o600)
    draft.write_text(line + "\n")
    flush(draft)
    draft.rename(path)
    flush(path.parent)


def kept(path: Path, make: Callable[[], str]) -> str:
    """What the file holds, which `make` gives the first time."""
    if not path.exists():
        write_durably(path, make())
    return path.read_text().strip()
