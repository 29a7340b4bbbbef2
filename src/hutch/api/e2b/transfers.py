"""The contents of files, in and out."""

import mimetypes
import posixpath
import re
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from ...guest.framing import CHUNK
from ...models.errors import InvalidError
from ...sandboxes import files
from ..context import body
from ..replies import BYTES, Json, Stream
from .errors import Unsupported
from .files import METADATA
from .multipart import files_in
from .routing import Routes
from .visit import Visit

routes = Routes()
_HEADER = "x-metadata-"
_MOST_METADATA = 4096
# No other type is named, so that nothing from a guest can run as a page or a script of the API's origin.
_HARMLESS = re.compile(r"(image|audio|video)/[\w.-]+")


@routes.on("GET", "/files")
async def download(request: Request) -> Response:
    visit = await Visit.begin(request)
    _, content = await files.read(visit.sandbox, path := await visit.resolve(request.query_params.get("path")), 0, None)
    kind = _HARMLESS.fullmatch(mimetypes.guess_file_type(path)[0] or "")
    name = quote(posixpath.basename(path), errors="replace")
    headers = {"Content-Type": kind[0] if kind else BYTES, "Content-Disposition": f"inline; filename*=UTF-8''{name}"}
    return Stream(content, headers=headers | {"Content-Security-Policy": "sandbox"})


@routes.on("POST", "/files")
async def upload(request: Request) -> Response:
    visit, named, metadata = await Visit.begin(request), request.query_params.get("path"), _metadata(request)
    attributes, written = {METADATA + key: text for key, text in metadata.items()}, []

    async def write(name: str | None, content: AsyncIterator[bytes]) -> None:
        if not (name := named or name):
            raise InvalidError("path: the file has no name")
        await files.write_for(visit.sandbox, path := await visit.resolve(name), content, visit.user, None, attributes)
        written.append({"name": posixpath.basename(path), "path": path, "type": "file", "metadata": metadata})

    content, kind = _decoded(request), request.headers.get("content-type", "")
    if kind.lower().startswith("multipart/"):
        async for name, part in files_in(kind, content):
            if written and named:
                raise InvalidError("path: names one file, and the form has several")
            await write(name, part)
    else:
        await write(None, content)
    return Json(written)


def _metadata(request: Request) -> dict[str, str]:
    found = {key.removeprefix(_HEADER): text for key, text in request.headers.items() if key.startswith(_HEADER)}
    if sum(len(METADATA + key + text) for key, text in found.items()) > _MOST_METADATA:
        raise InvalidError(f"The file's metadata is over {_MOST_METADATA} bytes.")
    return found


def _decoded(request: Request) -> AsyncIterator[bytes]:
    if (encoding := request.headers.get("content-encoding", "identity").lower()) not in ("identity", "gzip"):
        raise Unsupported(f"the encoding {encoding!r:.20}")
    return _inflated(body(request)) if encoding == "gzip" else body(request)


async def _inflated(content: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """A piece at a time, however much it holds."""
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        async for data in content:
            while piece := inflater.decompress(data, CHUNK):
                data = inflater.unconsumed_tail
                yield piece
            if inflater.unused_data:
                break
    except zlib.error as error:
        raise InvalidError(f"The body is not gzip: {error}") from None
    if not inflater.eof or inflater.unused_data:
        raise InvalidError("The body is not one whole gzip stream.")
