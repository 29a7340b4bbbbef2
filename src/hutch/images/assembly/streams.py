"""Reads tar streams, compressed or not, in one pass and in bounded memory."""

import bz2
import gzip
import hashlib
import lzma
import tarfile
from collections.abc import Callable, Iterator
from compression import zstd
from typing import IO, Any, cast

from ...guest.framing import CHUNK
from ...guest.tree import MAX_ENTRIES
from ...models.errors import BuildError

_LONGEST_HEADER = 256 << 10
_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"BZh": bz2.BZ2File,
    b"\xfd7zXZ\0": lzma.LZMAFile,
    b"\x28\xb5\x2f\xfd": zstd.open,
}


def decompressed(file: IO[bytes]) -> IO[bytes]:
    """`file` itself if it is not compressed."""
    start = file.read(tarfile.BLOCKSIZE)
    file.seek(0)
    if start[257:262] == b"ustar":  # A plain tar starts with a file's name, which may look like anything.
        return file
    return next((make(file) for magic, make in _DECOMPRESSORS.items() if start.startswith(magic)), file)


class TarStream:
    """Also the file that `tarfile` reads headers from, which it would otherwise take to be of any size."""

    def __init__(self, file: IO[bytes], limit: int, hashed: bool = False) -> None:
        self._file, self._limit, self._position = decompressed(file), limit, 0
        self._header = b""
        self._hash = hashlib.sha256() if hashed else None

    def __iter__(self) -> Iterator[tuple[tarfile.TarInfo, Iterator[bytes]]]:
        """Each member, with its content if that is read before the next."""
        try:
            archive = tarfile.TarFile(fileobj=cast(IO[bytes], self), encoding="utf-8", errors="surrogateescape")
        except tarfile.ReadError:
            if self._position:
                raise
            return  # An empty layer need not have even the blocks that end an archive.
        for _ in range(MAX_ENTRIES):
            if not (member := archive.next()):
                if self._header.strip(b"\0"):  # `tarfile` takes that for the end too.
                    raise BuildError("An archive is cut short, or has a damaged header.")
                return
            archive.members.clear()  # type: ignore[attr-defined]
            if not 0 <= member.size <= self._limit:
                raise BuildError(f"{member.name!r:.200} is larger than an image may be.")
            yield member, self._content(archive, member)
        raise BuildError(f"A layer has more than {MAX_ENTRIES} entries.")

    def digest(self) -> str:
        assert self._hash
        while self._take(CHUNK):
            pass
        return f"sha256:{self._hash.hexdigest()}"

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _LONGEST_HEADER:
            raise BuildError("A layer has a header that is too large.")
        data = self._take(size)
        self._header = data if size == tarfile.BLOCKSIZE else b""
        return data

    def seek(self, position: int) -> None:
        if position < self._position:
            raise BuildError("A layer has a header that points backwards.")
        while position > self._position and self._take(min(position - self._position, CHUNK)):
            pass

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def _take(self, size: int) -> bytes:
        data = self._file.read(size)
        self._position += len(data)
        if self._position > self._limit:
            raise BuildError("A layer is larger than an image may be.")
        if self._hash:
            self._hash.update(data)
        return data

    def _content(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
        if member.issparse() and (file := archive.extractfile(member)):
            yield from iter(lambda: file.read(_LONGEST_HEADER), b"")
            return
        for done in range(0, member.size, CHUNK):
            if len(data := self._take(size := min(CHUNK, member.size - done))) < size:
                raise BuildError(f"A layer ends in the middle of {member.name!r:.200}.")
            yield data
