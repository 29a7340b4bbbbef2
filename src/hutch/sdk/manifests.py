"""Submits a manifest, with the local files that it names. The daemon does all the reading of it."""

import os
import re
from collections.abc import Mapping
from contextlib import ExitStack
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any
lazy from tempfile import TemporaryDirectory

from ..guest.tree import Tally
from ..guest.tree.pack import pack
from ..models.errors import InvalidError, NotFoundError
from ..models.tasks import REMOTE
from .client import Client, encode_json, new_id
from .files import local_errors
from .transport import Interrupted
lazy from .checkouts import export

Source = Mapping[str, Any] | str | os.PathLike[str]


async def check(client: Client, manifest: Source) -> dict[str, Any]:
    fields = await _check(client, manifest, _text_of(manifest))
    await client.transport.offload(partial(_rehearse, deepcopy(fields), manifest))
    return fields


async def submit(client: Client, manifest: Source) -> dict[str, Any]:
    text, headers = _text_of(manifest), {"Idempotency-Key": new_id() + new_id()}
    if isinstance(manifest, Mapping) and not manifest.keys() & {"repository", "verify"}:
        made: dict[str, Any] = await client.call("POST", "/tasks", text, headers=headers)
        return made
    fields = await _check(client, manifest, text)
    with ExitStack() as undo:
        with local_errors(InvalidError):
            trees = await client.transport.offload(partial(_local_trees, fields, manifest, undo))

        async def attempt() -> dict[str, Any]:
            for section, path in trees:
                with local_errors(InvalidError):
                    section["upload"] = (await client.send("POST", "/uploads", pack(str(path), Tally())))["id"]
            try:
                made: dict[str, Any] = await client.send("POST", "/tasks", fields, headers=headers)
            except NotFoundError as error:  # Uploads do not outlive the daemon.
                raise Interrupted(str(error)) from None
            return made

        return await client.persist(attempt)


def _text_of(manifest: Source) -> bytes:
    if isinstance(manifest, Mapping):
        return encode_json(dict(manifest))
    if not isinstance(manifest, str | os.PathLike) or "\n" in os.fspath(manifest):
        raise InvalidError("A manifest is a dict, or the path of a file.")
    with local_errors(InvalidError), open(manifest, "rb") as file:
        return file.read((1 << 20) + 1)


async def _check(client: Client, manifest: Source, text: bytes) -> dict[str, Any]:
    try:
        fields: dict[str, Any] = await client.call("POST", "/task-check", text)
    except InvalidError as error:
        if isinstance(manifest, Mapping):
            raise
        raise InvalidError("\n".join(f"{os.fspath(manifest)}, {line}" for line in str(error).splitlines())) from None
    return fields


def _rehearse(fields: dict[str, Any], manifest: Source) -> None:
    with ExitStack() as undo, local_errors(InvalidError):
        _local_trees(fields, manifest, undo)


def _local_trees(fields: dict[str, Any], manifest: Source, undo: ExitStack) -> list[tuple[dict[str, Any], Path]]:
    """What to upload, each with the part of `fields` that takes its id. Paths are relative to the manifest's file."""
    file = None if isinstance(manifest, Mapping) else Path(manifest).absolute()
    # A pipe, such as /dev/stdin, is in no directory that was meant.
    base = file.parent if file and file.is_file() and file.parts[1] not in ("dev", "proc") else Path.cwd()
    repository, verify, trees = fields.get("repository", {}), fields.get("verify", {}), []
    if isinstance(verify.get("files"), list):
        verify["files"] = {path: {"local": path} for path in verify["files"]}
    for content in verify.get("files", {}).values():
        if isinstance(content, dict) and "local" in content:
            if not (path := (base / os.path.expanduser(content["local"])).resolve()).exists():
                raise InvalidError(f"verify.files: there is no {path}")
            trees.append((content, path))
    if (url := repository.get("url")) and not re.match(REMOTE, url):
        hidden = [path for _, path in trees] + ([file.resolve()] if file and verify.get("files") else [])
        copy = Path(undo.enter_context(TemporaryDirectory(prefix="hutch-")), "source")
        source = (base / os.path.expanduser(url)).resolve()
        export(source, copy, repository.get("branch"), repository.get("commit"), hidden)
        trees.append((repository, copy))
    return trees
