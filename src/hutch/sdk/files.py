"""Files in a sandbox."""

import contextlib
import io
import os
import posixpath
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing, closing
from functools import partial
from typing import BinaryIO, Self, cast

from ..guest.framing import CHUNK, Kind
from ..guest.tree import Tally, TreeError
from ..guest.tree.pack import measure, pack
from ..guest.tree.unpack import Unfinished, Unpacker
from ..models.errors import (
    FileMissingError,
    FileNotDirectoryError,
    GuestError,
    HutchError,
    InvalidError,
    TooLargeError,
    UnreachableError,
    file_error,
    named_file_error,
)
from ..models.records import FileEvent, FileInfo, Transfer, from_json
from ..models.units import format_size, parse_size
from .client import PASSING, Client, Retries, as_bytes, new_id
from .transport import Interrupted
from .visit import Timeline

Path = str | os.PathLike[str]
# Called with the bytes copied so far, and their total.
Progress = Callable[[int, int], object]
Content = bytes | bytearray | memoryview | str | BinaryIO | Iterable[bytes]
MAX_READ = 1 << 30
MAX_LISTED = 1_000_000
_READ_SECONDS = 60.0
_FileInfos = list[FileInfo]


class AsyncWatch:
    """Yields each change from the moment that it was opened, until its directory is removed."""

    def __init__(self, client: Client, path: str) -> None:
        self._client, self._path = client, path
        self._cursor = 0
        self._unread: deque[FileEvent] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> FileEvent:
        while not self._unread:
            page = await self._client.call("GET", self._path, query={"cursor": self._cursor})
            if page["ended"]:
                raise StopAsyncIteration
            self._cursor = page["next_cursor"]
            self._unread += (from_json(FileEvent, event) for event in page["events"])
        return self._unread.popleft()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        with contextlib.suppress(HutchError):  # It has gone with the sandbox, or will expire.
            await self._client.call("DELETE", self._path, patience=0)


class AsyncFiles:
    """Relative paths start from the working directory. A failure is a FileError, and the matching built-in too."""

    def __init__(self, timeline: Timeline, sandbox_path: str) -> None:
        self._visit, self._sandbox_path, self._path = timeline.visit, sandbox_path, f"{sandbox_path}/files"

    async def read(self, path: Path, *, max_size: int | str = MAX_READ) -> bytes:
        content, max_size = io.BytesIO(), parse_size(max_size)
        async with aclosing(self.stream(path)) as pieces:
            async for piece in pieces:
                content.write(piece)
                if content.tell() > max_size:
                    raise TooLargeError(f"{path} is over {format_size(max_size)}; use stream() or download().")
        return content.getvalue()

    async def stream(self, path: Path, offset: int = 0) -> AsyncGenerator[bytes]:
        """The file in pieces, from `offset`."""
        client = self._visit()
        retries = Retries(client)
        version = None
        while True:
            try:
                query = {"path": os.fspath(path), "offset": offset, "version": version}
                reply = await client.open("GET", f"{self._path}/content", None, query, {}, _READ_SECONDS)
                with closing(reply):
                    version = reply.header("Hutch-Version")
                    while piece := await reply.read(CHUNK):
                        offset += len(piece)
                        retries.reset()
                        yield piece
                return
            except PASSING as error:
                await retries.wait_or_raise(error)

    async def write(self, path: Path, content: Content, *, mode: int | None = None, user: str | None = None) -> None:
        """The file appears whole or not at all. Missing directories are made.

        Bytes, text and seekable files are sent again if the daemon restarts; any other stream can be read only
        once, so the write then fails.
        """
        client = self._visit()
        if not isinstance(mode, int | None):
            raise InvalidError("mode: must be a number, such as 0o755")
        query = {"path": os.fspath(path), "mode": None if mode is None else f"{mode:o}", "user": user}
        pieces = _pieces_of(content)
        await client.persist(lambda: client.send("PUT", f"{self._path}/content", pieces(), query=query))

    async def upload(
        self, local: Path, path: Path, *, user: str | None = None, progress: Progress | None = None
    ) -> Transfer:
        """Copies a file, or merges a directory's contents into `path`, keeping modes, times and links.

        If `path` ends with a slash, or is a directory and `local` a file, `local` goes into it under its own name.
        With `user`, the copy is made as that user.
        """
        client = self._visit()
        source = os.fspath(local)
        query = {"path": os.fspath(path), "name": os.path.basename(os.path.abspath(source)) or "/", "user": user}
        with local_errors(InvalidError):
            os.stat(source)
            total = await client.transport.offload(partial(measure, source)) if progress else 0

        def pieces() -> Iterator[bytes]:
            with local_errors(InvalidError), closing(pack(source, tally := Tally())) as stream:
                for piece in stream:
                    yield piece
                    if progress:
                        progress(tally.bytes, total)

        sent = await client.persist(lambda: client.send("PUT", f"{self._path}/tree", pieces(), query=query))
        return from_json(Transfer, sent)

    async def download(
        self, path: Path, local: Path, *, within: Path | None = None, progress: Progress | None = None
    ) -> Transfer:
        """The reverse of `upload`. Nothing is written outside `local`, and setuid and setgid bits are dropped.

        A file goes into a directory only if `local` ends with a slash.

        With `within`, `local` is relative to that directory and no link between the two is followed. Use it when
        `local` lies inside an earlier download, whose links the guest chose.
        """
        client = self._visit()
        query = {"path": os.fspath(path)}
        total = (await client.call("GET", f"{self._path}/size", query=query))["bytes"] if progress else 0
        name = posixpath.basename(posixpath.normpath(path))
        base = None if within is None else os.fspath(within)
        unfinished: Unfinished = set()

        async def attempt() -> Transfer:
            unpacker = Unpacker(os.fspath(local), name, within=base, unfinished=unfinished)
            with closing(unpacker), local_errors(GuestError):
                async with aclosing(client.frames("GET", f"{self._path}/tree", query=query)) as frames:
                    async for kind, payload in frames:
                        if kind == Kind.DATA:
                            await client.transport.offload(partial(unpacker.feed, payload))
                            if progress:
                                progress(unpacker.tally.bytes, total)
                unpacker.finish()
            return Transfer(**vars(unpacker.tally))

        return await client.persist(attempt)

    async def stat(self, path: Path, *, follow: bool = False) -> FileInfo:
        """Describes a link itself, unless `follow`."""
        query = {"path": os.fspath(path), "follow": follow}
        return from_json(FileInfo, await self._visit().call("GET", f"{self._path}/stat", query=query))

    async def exists(self, path: Path) -> bool:
        try:
            await self.stat(path, follow=True)
        except FileMissingError, FileNotDirectoryError:
            return False
        return True

    async def list(self, path: Path = ".") -> _FileInfos:
        """In order of name."""
        entries = await self._visit().pages(f"{self._path}/list", "entries", {"path": os.fspath(path)}, MAX_LISTED)
        return [from_json(FileInfo, entry) for entry in entries]

    async def readlink(self, path: Path) -> str:
        if (target := (await self.stat(path)).target) is None:
            raise named_file_error("EINVAL", "Not a link", os.fspath(path))
        return target

    async def mkdir(self, path: Path, *, mode: int = 0o755, user: str | None = None) -> None:
        """Makes missing parents too, and accepts a directory that exists."""
        await self._change("mkdir", path, mode=mode, user=user)

    async def rename(self, path: Path, destination: Path) -> None:
        await self._change("rename", path, destination=destination)

    async def copy(self, path: Path, destination: Path) -> None:
        """Copies within the sandbox, by the rules of `upload`."""
        await self._change("copy", path, destination=destination)

    async def remove(self, path: Path, *, recursive: bool = False) -> None:
        await self._change("remove", path, recursive=recursive)

    async def symlink(self, target: Path, path: Path) -> None:
        """Makes `path` a link to `target`: the order of `ln -s`."""
        await self._change("symlink", path, target=target)

    async def chmod(self, path: Path, mode: int) -> None:
        await self._change("chmod", path, mode=mode)

    async def chown(self, path: Path, user: str, *, recursive: bool = False) -> None:
        """`user` is USER or USER:GROUP, by name or number."""
        await self._change("chown", path, user=user, recursive=recursive)

    async def truncate(self, path: Path, size: int | str = 0) -> None:
        await self._change("truncate", path, size=size)

    async def watch(self, path: Path, *, recursive: bool = False) -> AsyncWatch:
        """Changes are recorded from when this returns."""
        client = self._visit()
        watch = f"{self._sandbox_path}/watches/{new_id()}"
        await client.call("PUT", watch, {"path": path, "recursive": recursive})
        return AsyncWatch(client, watch)

    async def _change(self, action: str, path: Path, **arguments: object) -> None:
        await self._visit().call(
            "POST", f"{self._path}/changes", {"id": new_id(), "action": action, "path": path, **arguments}
        )


def _pieces_of(content: Content) -> Callable[[], bytes | Iterator[bytes]]:
    """A function that gives the content from its start, for each attempt."""
    if isinstance(content, str | bytes | bytearray | memoryview):
        whole = as_bytes(content, "content")
        return lambda: whole if len(whole) <= CHUNK else iter(partial(io.BytesIO(whole).read, CHUNK), b"")
    if isinstance(content, io.TextIOBase) or not isinstance(content, Iterable):
        raise InvalidError("The content must be bytes, text, a file opened in binary mode, or an iterable of bytes.")
    file = cast(BinaryIO, content) if hasattr(content, "seekable") else None
    start = file.tell() if file and file.seekable() else None
    begun = False

    def pieces() -> Iterator[bytes]:
        nonlocal begun
        if file and start is not None:
            file.seek(start)
        elif begun:
            raise UnreachableError("The write was interrupted, and its content cannot be read a second time.")
        begun = True
        yield from iter(partial(file.read, CHUNK), b"") if file else (as_bytes(piece, "content") for piece in content)

    return pieces


@contextlib.contextmanager
def local_errors(bad_tree: type[HutchError]) -> Iterator[None]:
    try:
        yield
    except HutchError, Interrupted:
        raise
    except OSError as error:
        raise file_error(error.errno, error.strerror, error.filename and os.fsdecode(error.filename)) from None
    except TreeError as error:
        raise bad_tree(str(error)) from None
