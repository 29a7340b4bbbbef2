"""What differs from the image, as a tar stream.

Each directory in it is listed in full, before its entries, so whatever it does not list was removed. An entry that is
as it was in the image stands as a hard link to itself.
"""

import os
import stat
from collections.abc import Callable, Iterator

from .framing import CHUNK
from .system import PRIVATE, mount_points

_BLOCK = 512


def delta(since: int, was_moved: Callable[[str], bool]) -> Iterator[bytes]:
    """`since` is in nanoseconds, between the making of the image and the first change to it."""
    batch = bytearray()
    for piece in _entries(since, was_moved):
        batch += piece
        if len(batch) >= CHUNK:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch) + bytes(2 * _BLOCK)


def _entries(since: int, was_moved: Callable[[str], bool]) -> Iterator[bytes]:
    import tarfile  # Not at the top: it would slow every boot.

    types = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}
    foreign = {*mount_points(), PRIVATE} - {"/"}
    first_names: dict[tuple[int, int], str] = {}
    pending = [("/", False)]
    while pending:
        path, moved = pending.pop()
        status = os.lstat(path)
        entry = tarfile.TarInfo(f".{path}")
        if not (kind := types.get(stat.S_IFMT(status.st_mode))):
            continue
        # The overlay copies a file up with all the directories above it, and that gives each a new change time.
        if path in foreign or (status.st_ctime_ns < since and path != "/" and not moved):
            entry.type, entry.linkname = tarfile.LNKTYPE, entry.name
            yield entry.tobuf()
            continue
        entry.type, entry.mode, entry.uid, entry.gid = kind, stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid
        sign, (seconds, rest) = "-" * (status.st_mtime_ns < 0), divmod(abs(status.st_mtime_ns), 10**9)
        entry.pax_headers = {"mtime": f"{sign}{seconds}.{rest:09}"}
        if kind == tarfile.DIRTYPE:
            moved = moved or was_moved(path)
            pending += ((os.path.join(path, name), moved) for name in os.listdir(path))
        elif status.st_nlink > 1 and (first := first_names.setdefault((status.st_dev, status.st_ino), path)) != path:
            entry.type, entry.linkname = tarfile.LNKTYPE, f".{first}"
        elif kind == tarfile.SYMTYPE:
            entry.linkname = os.readlink(path)
        else:
            entry.size = status.st_size
        yield entry.tobuf()
        if entry.size:
            with open(path, "rb", buffering=0) as file:
                while data := file.read(min(entry.size, CHUNK)):
                    yield data
            yield bytes(-entry.size % _BLOCK)
