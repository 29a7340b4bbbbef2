"""Calls about files. As on E2B they have root's rights, and what they make belongs to the user."""

import contextlib
import errno
import os
import posixpath
import stat
from datetime import UTC, datetime
from typing import Annotated

from pydantic import Field

from ...models.errors import InvalidError, file_error
from ...models.requests import Remove, RenameOrCopy
from ...sandboxes import files
from ...sandboxes.sandbox import Sandbox
from .connect import Reply, unary
from .routing import Message, Routes
from .visit import Visit

routes = Routes()
SERVICE = "/filesystem.Filesystem/"
# Starts the names of the extended attributes that hold a file's metadata.
METADATA = "user.e2b."
_TYPES = {"file": "FILE_TYPE_FILE", "directory": "FILE_TYPE_DIRECTORY"}
_LETTERS = {"directory": "d", "symlink": "L"}
_LAST_SECOND = 253_402_300_799


class _Path(Message):
    path: str = ""


class _Listing(_Path):
    depth: Annotated[int, Field(ge=0)] = 1


class _Move(Message):
    source: str
    destination: str


@routes.on("POST", f"{SERVICE}Stat")
@unary(_Path)
async def describe(visit: Visit, asked: _Path) -> Reply:
    return {"entry": entry(await files.details(visit.sandbox, await visit.resolve(asked.path)))}


@routes.on("POST", f"{SERVICE}ListDir")
@unary(_Listing)
async def list_directory(visit: Visit, asked: _Listing) -> Reply:
    found = await files.walk(visit.sandbox, await visit.resolve(asked.path), asked.depth or 1)
    return {"entries": [entry(each) for each in found]}


@routes.on("POST", f"{SERVICE}MakeDir")
@unary(_Path)
async def make_directory(visit: Visit, asked: _Path) -> Reply:
    if found := await look(visit.sandbox, path := await visit.resolve(asked.path)):
        number = errno.EEXIST if "directory" in (found.type, found.leads_to) else errno.ENOTDIR
        raise file_error(number, os.strerror(number), path)
    await files.mkdir_for(visit.sandbox, path, visit.user)
    return {"entry": entry(await files.details(visit.sandbox, path))}


@routes.on("POST", f"{SERVICE}Move")
@unary(_Move)
async def move(visit: Visit, asked: _Move) -> Reply:
    sandbox, source, destination = (
        visit.sandbox,
        await visit.resolve(asked.source),
        await visit.resolve(asked.destination),
    )
    await files.stat(sandbox, source, follow=False)
    await files.mkdir_for(sandbox, posixpath.dirname(destination), visit.user)
    await files.change(sandbox, RenameOrCopy(action="rename", path=source, destination=destination))
    return {"entry": entry(await files.details(sandbox, destination))}


@routes.on("POST", f"{SERVICE}Remove")
@unary(_Path)
async def remove(visit: Visit, asked: _Path) -> Reply:
    if not asked.path:  # That would stand for the working directory.
        raise InvalidError("path: must not be empty")
    with contextlib.suppress(FileNotFoundError):
        await files.change(visit.sandbox, Remove(action="remove", path=await visit.resolve(asked.path), recursive=True))
    return {}


async def look(sandbox: Sandbox, path: str) -> files.FileDetails | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return await files.details(sandbox, path)
    return None


def entry(file: files.FileDetails) -> Reply:
    """A link has the type of what it leads to."""
    metadata = {key.removeprefix(METADATA): text for key, text in file.attributes.items() if key.startswith(METADATA)}
    return {
        "name": readable(file.name),
        "path": readable(file.path),
        "type": _TYPES.get(file.leads_to or file.type, "FILE_TYPE_SYMLINK" if file.target else "FILE_TYPE_UNSPECIFIED"),
        "size": file.size,
        "mode": file.mode & 0o777,
        "permissions": _LETTERS.get(file.type, "-") + stat.filemode(file.mode & 0o777)[1:],
        "owner": file.owner,
        "group": file.group,
        "modifiedTime": moment(file.mtime),
        "metadata": {readable(key): readable(text) for key, text in metadata.items()},
        **({"symlinkTarget": readable(file.resolved), "isSymlink": True} if file.resolved else {}),
    }


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(min(max(seconds, 0), _LAST_SECOND), UTC).isoformat().replace("+00:00", "Z")


def readable(name: str) -> str:
    """Protobuf takes only UTF-8."""
    return name.encode(errors="replace").decode()
