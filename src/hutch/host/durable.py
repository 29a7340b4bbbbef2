"""Files that must survive a power cut."""

import os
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
