"""File operations. Paths are absolute by the time they get here, and failures are OSErrors."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator

from .accounts import acting_as, find_account
from .details import Details
from .framing import CHUNK
from .replacement import Replacement, make_directories
from .tree import Tally
from .tree.pack import pack
from .tree.unpack import Unfinished, Unpacker

_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}
# Keeps a page within one frame even if every byte of every name needs a JSON escape.
_PAGE_CHARACTERS = 400_000
_ENTRY_CHARACTERS = 30
# Shared, since the agent cannot tell a retry from a new upload. One that is cut short adds at most its depth.
_unfinished: Unfinished = set()


def describe(path: str, follow: bool = False, details: Details | None = None) -> dict[str, object]:
    status = os.stat(path, follow_symlinks=follow)
    return {
        "name": os.path.basename(path.rstrip("/")) or "/",
        "path": path,
        "type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "uid": status.st_uid,
        "gid": status.st_gid,
        "mtime": status.st_mtime,
        "target": os.readlink(path) if stat.S_ISLNK(status.st_mode) else None,
        **(details.of(path, status) if details else {}),
    }


def list_directory(path: str, cursor: str, details: Details | None) -> dict[str, object]:
    entries: list[dict[str, object]] = []
    room = _PAGE_CHARACTERS
    for name in sorted(name for name in os.listdir(path) if name > cursor):
        if room <= 0:
            return {"entries": entries, "next_cursor": entries[-1]["name"]}
        with contextlib.suppress(FileNotFoundError):
            entries.append(entry := describe(os.path.join(path, name), details=details))
            room -= 2 * (len(path) + 2 * len(name) + len(str(entry["target"]))) + _ENTRY_CHARACTERS
            room -= 2 * len(str(entry)) if details else 0
    return {"entries": entries, "next_cursor": None}


def read(path: str, offset: int, version: str | None, limit: int) -> Iterator[bytes | memoryview]:
    """The file's version, which must be `version` if that is given, and then its content.

    Each piece is valid only until the next is asked for.
    """
    with open(path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "Not a regular file", path)
        if status.st_size > limit:
            raise OSError(errno.EFBIG, "The file is larger than a download may be", path)
        found = f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"
        if version not in (None, found):
            raise OSError(errno.ESTALE, "The file changed while it was being read", path)
        yield found.encode()
        if offset:
            file.seek(offset)
        buffer = memoryview(bytearray(min(status.st_size + 4096, CHUNK)))
        while size := file.readinto(buffer):
            yield buffer[:size]


def write(
    path: str,
    content: Iterable[memoryview],
    mode: int | None,
    user: str | None,
    give_to: str | None = None,
    attributes: dict[str, str] | None = None,
) -> None:
    """Writes through links and makes missing parents. An existing file keeps its mode and, for root, its owner.

    With `give_to`, root writes it for that user, and a new file is there from its first byte.
    """
    if path.endswith("/"):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), path)
    with acting_as(user), contextlib.ExitStack() as undo:
        owner = -1, -1
        with contextlib.suppress(FileNotFoundError):
            old = os.stat(path)
            if not stat.S_ISREG(old.st_mode):
                raise OSError(errno.EISDIR if stat.S_ISDIR(old.st_mode) else errno.EINVAL, "Not a regular file", path)
            mode = stat.S_IMODE(old.st_mode) if mode is None else mode
            owner = owner if user else (old.st_uid, old.st_gid)
        parent, name = os.path.split(os.path.realpath(path))
        owner = _make_directories_for(give_to, parent) or owner
        undo.callback(os.close, directory := os.open(parent, os.O_DIRECTORY))
        mode = 0o644 if mode is None else mode
        first_mode = mode & 0o644 if give_to else 0o600
        try:
            undo.callback((file := Replacement(directory, os.fsencode(name), first_mode, not give_to)).discard)
            os.fchown(file.fd, *owner)
            for data in content:
                file.write(data)
            for key, value in (attributes or {}).items():
                os.setxattr(file.fd, key, os.fsencode(value))
            if mode != first_mode:
                os.fchmod(file.fd, mode)
            file.commit()
        except OSError as error:
            raise OSError(error.errno, error.strerror, path) from None


def unpack(path: str, name: str, stream: Iterable[bytes | memoryview], user: str | None) -> dict[str, int]:
    unpacker = Unpacker(path, name, trusted=True, unfinished=_unfinished)
    with acting_as(user), contextlib.closing(unpacker):
        for data in stream:
            unpacker.feed(data)
        unpacker.finish()
    return vars(unpacker.tally)


def mkdir(path: str, mode: int, user: str | None, give_to: str | None = None) -> None:
    """Makes missing parents too, and accepts a directory that exists."""
    with acting_as(user):
        if not os.path.isdir(path):
            _make_directories_for(give_to, path)
            os.chmod(path, mode)


def _make_directories_for(user: str | None, path: str) -> tuple[int, int] | None:
    """Those that are missing become the user's, whose ids this returns."""
    if not user:
        make_directories(path)
        return None
    account, missing, parent = find_account(user), [], os.path.normpath(path)
    while not os.path.lexists(parent):
        missing.append(parent)
        parent = os.path.dirname(parent)
    make_directories(path)
    for directory in missing:
        os.chown(directory, account.uid, account.gid, follow_symlinks=False)
    return account.uid, account.gid


def rename(path: str, destination: str) -> None:
    os.rename(path, destination)


def copy(path: str, destination: str) -> None:
    source = os.path.realpath(path)
    if os.path.commonpath([source, os.path.realpath(destination)]) == source:
        raise OSError(errno.EINVAL, "Cannot copy into itself", destination)
    unpack(destination, os.path.basename(os.path.normpath(path)), pack(path, Tally()), None)


def remove(path: str, recursive: bool) -> None:
    path = path.rstrip("/") or "/"
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif recursive:
        import shutil  # Not at the top: it would slow every boot.

        shutil.rmtree(path)
    else:
        os.rmdir(path)


def symlink(path: str, target: str) -> None:
    os.symlink(target, path)


def chmod(path: str, mode: int) -> None:
    os.chmod(path, mode)


def chown(path: str, user: str, recursive: bool) -> None:
    account = find_account(user)
    os.chown(path, account.uid, account.gid)
    for _, directories, names, fd in os.fwalk(path) if recursive else []:
        for name in directories + names:
            os.chown(name, account.uid, account.gid, dir_fd=fd, follow_symlinks=False)


def truncate(path: str, size: int) -> None:
    os.truncate(path, size)
