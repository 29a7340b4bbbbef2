"""Images."""

import contextlib
import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import IO, Unpack
from urllib.parse import quote

from ..guest.framing import CHUNK, Kind
from ..models.errors import InvalidError, NotFoundError
from ..models.records import ImageInfo, from_json
from ..models.references import image_name, split_registry
from .client import Client
from .files import Path, local_errors
from .handle import Connected, Connection
from .reach import Network
lazy from .build_context import pack_context, read_text

# Called with each piece of text that the job has to show.
Progress = Callable[[str], object]
# A user name and a password or token, for each registry.
Credentials = Mapping[str, tuple[str, str]]


class AsyncImages(Connected):
    """The root file systems that sandboxes start from. A new image takes the place of one with the same name."""

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._client = self._connect(connection)

    async def list(self) -> Sequence[ImageInfo]:
        return [from_json(ImageInfo, each) for each in (await self._client.call("GET", "/images"))["images"]]

    async def get(self, name: str) -> ImageInfo:
        return from_json(ImageInfo, await self._client.call("GET", _path_of(name)))

    async def pull(
        self,
        reference: str,
        *,
        name: str | None = None,
        username: str | None = None,
        password: str | None = None,
        progress: Progress | None = None,
    ) -> ImageInfo:
        if (username is None) != (password is None):
            raise InvalidError("Give both a username and a password, or neither.")
        login = {split_registry(reference)[0]: (username, password or "")} if username is not None else {}
        request = {"reference": reference, "name": name, "credentials": _logins(login)}
        return await make_image(self._client, "pull", request, progress)

    async def import_archive(
        self, archive: Path, *, name: str | None = None, progress: Progress | None = None
    ) -> ImageInfo:
        """An OCI archive or the output of `docker save`, compressed or not."""
        if os.path.isdir(archive):
            raise InvalidError(f"{archive} is a directory. If it is an OCI layout, make a tar of its contents.")
        with local_errors(InvalidError), open(archive, "rb") as file:
            request: dict[str, object] = {"name": name and image_name(name)}
            return await make_image(self._client, "import", request, progress, ("archive", file))

    async def build(
        self,
        name: str,
        context: Path | None = None,
        *,
        dockerfile: str | None = None,
        file: Path | None = None,
        args: Mapping[str, str] | None = None,
        target: str | None = None,
        cache: bool = True,
        pull: bool = False,
        credentials: Credentials | None = None,
        memory: int | str | None = None,
        disk: int | str | None = None,
        network: Network | None = None,
        progress: Progress | None = None,
    ) -> ImageInfo:
        """`context` is a local directory. `dockerfile` is text: by default that of `file`, or of its Dockerfile."""
        request: dict[str, object] = {
            "name": image_name(name),
            "args": dict(args or {}),
            "target": target,
            "network": network,
        }
        request |= {"cache": cache, "pull": pull, "credentials": _logins(credentials), "memory": memory, "disk": disk}
        if file is None and context is not None:
            file = os.path.join(context, "Dockerfile")
        with local_errors(InvalidError):
            if dockerfile is None and file is None:
                raise InvalidError("Give a context with a Dockerfile in it, or the text of one.")
            request["dockerfile"] = read_text(str(file)) if dockerfile is None else dockerfile
            if context is None:
                return await make_image(self._client, "build", request, progress)
            with await self._client.transport.offload(partial(pack_context, os.fspath(context), str(file))) as packed:
                return await make_image(self._client, "build", request, progress, ("context", packed))

    async def remove(self, name: str) -> None:
        """Sandboxes and snapshots that were made from it are not affected."""
        await self.get(name)
        with contextlib.suppress(NotFoundError):  # An attempt whose reply was lost has removed it.
            await self._client.call("DELETE", _path_of(name))


async def make_image(
    client: Client,
    how: str,
    request: Mapping[str, object],
    progress: Progress | None,
    upload: tuple[str, IO[bytes]] | None = None,
) -> ImageInfo:
    """`upload` is a file to send first, and the field for its id. If the daemon restarts, it all begins again."""
    start = upload[1].tell() if upload and upload[1].seekable() else None
    begun = False

    async def attempt() -> ImageInfo:
        nonlocal begun
        fields = dict(request)
        if upload:
            field, file = upload
            if start is not None:
                file.seek(start)
            elif begun:
                raise InvalidError("The upload was interrupted, and a pipe cannot be read a second time.")
            begun = True
            fields[field] = (await client.send("POST", "/uploads", iter(partial(file.read, CHUNK), b"")))["id"]
        async with aclosing(client.frames("POST", f"/images/{how}", fields)) as frames:
            async for kind, payload in frames:
                if kind == Kind.DATA and progress:
                    progress(payload.decode())
        return from_json(ImageInfo, json.loads(payload))

    return await client.persist(attempt)


def _path_of(name: str) -> str:
    return f"/images/{quote(image_name(name), safe='')}"


def _logins(credentials: Credentials | None) -> dict[str, dict[str, str]]:
    return {host: {"username": user, "password": password} for host, (user, password) in (credentials or {}).items()}
