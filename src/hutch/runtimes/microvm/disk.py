"""A guest's private disk: a sparse file with ext4 in it, which takes what the guest writes over its image."""

from pathlib import Path

from ...host import programs
from . import layers

NAME = "disk"
# No journal: the disk is only ever saved together with the memory that goes with it.
_FORMAT = ["-qF", "-b4096", "-i8192", "-m0", "-O^has_journal,^resize_inode,sparse_super2"]
_LAZILY = "-Enum_backup_sb=0,lazy_itable_init=1,nodiscard"
_SPARE, _SHARE_FOR_TABLES, _GRAIN = 64 << 20, 16, 1 << 20


def size_for(limit: int) -> int:
    """The agent holds the guest to the limit itself. This is what not even root can go past."""
    return (limit + limit // _SHARE_FOR_TABLES + _SPARE) // _GRAIN * _GRAIN


def make(directory: Path, limit: int, state: Path | None) -> None:
    with (directory / NAME).open("xb") as file:
        if state:
            return layers.stack([state / NAME], file.fileno())
        file.truncate(size_for(limit))
    programs.run("mkfs.ext4", *_FORMAT, _LAZILY, directory / NAME, timeout=300)
    return None


def save(directory: Path, limit: int, into: Path) -> None:
    with (directory / NAME).open("rb") as file:
        layers.of_sparse_file(into / NAME, file.fileno(), size_for(limit))


def used(directory: Path) -> int:
    return (directory / NAME).stat().st_blocks * 512
