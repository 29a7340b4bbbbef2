"""A Dockerfile's COPY and ADD, from one image to another. The build's context is an image too."""

import fnmatch
import os
import posixpath
import stat
import tarfile
import tempfile
from collections.abc import Iterator

import xxhash

from ...models.errors import BuildError
from . import tree
from .erofs import Erofs
from .layers import apply_archive
from .streams import TarStream, decompressed
from .tree import Node, Owner


class Copy:
    """Without an `owner` or a `mode`, what is copied keeps its own."""

    def __init__(self, image: Erofs, source: Erofs, owner: Owner | None = None, mode: int | None = None) -> None:
        self._image, self._source, self._owner, self._mode = image, source, owner, mode
        self._copies: dict[Node, Node] = {}

    def matches(self, patterns: list[str], destination: str, unpack_limit: int = 0) -> None:
        """With an `unpack_limit`, an archive is unpacked instead."""
        found, path = list(_matches(self._source, patterns)), os.fsencode(destination)
        if len(found) > 1 and not _is_directory(self._image, path):
            raise BuildError("With more than one source, the destination must be a directory and end with /.")
        for name, node in found:
            if node.is_directory:
                self.merge(node, path)
            elif not (unpack_limit and self._unpacked(node, path, unpack_limit)):
                above, name = landing(self._image, path, name)
                self._put(node, self._directory(above), name)

    def merge(self, top: Node, path: bytes) -> None:
        """Into a directory that is there, also by way of a link such as /bin."""
        places = {top: (self._directory(path), path)}
        for parent, name, node in tree.descendants(top):
            into, above = places[parent]
            old = tree.find(self._image.root, above + b"/" + name) if node.is_directory else None
            copy = old if old and old.is_directory else self._put(node, into, name)
            if copy is old and into.children.get(name) is old:
                self._stamp(old, node)
            places[node] = copy, above + b"/" + name

    def _directory(self, path: bytes) -> Node:
        return tree.directory(self._image.root, path, self._owner or (0, 0))

    def _put(self, node: Node, directory: Node, name: bytes) -> Node:
        if (old := directory.children.get(name)) and old.is_directory:
            raise BuildError(f"{tree.shown(name)} is a directory in the image, and cannot be replaced by a file.")
        if node.is_directory or not (copy := self._copies.get(node)):
            copy = self._copies[node] = self._image.take(self._source, node)
            self._stamp(copy, node)
        directory.children[tree.checked(name)] = copy
        return copy

    def _stamp(self, copy: Node, node: Node) -> None:
        copy.uid, copy.gid = self._owner or (node.uid, node.gid)
        copy.mode = node.mode if self._mode is None or node.target else stat.S_IFMT(node.mode) | self._mode
        copy.modified = node.modified

    def _unpacked(self, node: Node, path: bytes, limit: int) -> bool:
        with tempfile.TemporaryFile(dir=".") as file:
            file.writelines(self._source.content(node))
            file.seek(0)
            try:
                tarfile.TarInfo.frombuf(decompressed(file).read(tarfile.BLOCKSIZE), "utf-8", "surrogateescape")
            except Exception:  # Each decompressor has errors of its own, and any of them says: no archive.
                return False
            file.seek(0)
            self._directory(path)
            apply_archive(self._image, TarStream(file, limit), path, self._owner)
        return True


def landing(image: Erofs, destination: bytes, name: bytes) -> tuple[bytes, bytes]:
    """The directory and the name that a file called `name` gets. A link that is the destination is written through."""
    if _is_directory(image, destination):
        return destination, name
    while True:  # Looking the destination up has shown that its links do not loop.
        above, name = posixpath.split(destination)
        if not (parent := tree.find(image.root, above)) or not (old := parent.children.get(name)) or not old.target:
            return above, name
        destination = posixpath.join(above, old.target)


def _is_directory(image: Erofs, path: bytes) -> bool:
    return path.endswith(b"/") or bool((found := tree.find(image.root, path)) and found.is_directory)


def fingerprint(source: Erofs, patterns: list[str]) -> str:
    """Of what the patterns match. As in Docker, times do not count."""
    digest = xxhash.xxh3_128()
    for top_name, top in _matches(source, patterns):
        for _, name, node in [(top, top_name, top), *tree.descendants(top)]:
            digest.update(repr((name, node.mode, node.target, node.size * node.is_file, len(node.children))).encode())
            for data in source.content(node) if node.is_file else ():
                digest.update(data)
    return digest.hexdigest()


def find_owner(image: Erofs, text: str) -> Owner:
    """`USER[:GROUP]`, by the image's own files."""

    def look_up(file: bytes, name: str) -> list[str]:
        node = tree.find(image.root, file)
        lines = b"".join(image.content(node)).decode(errors="replace").splitlines() if node and node.is_file else []
        for row in (line.split(":") for line in lines):
            if row[0] == name and len(row) > 3 and row[2].isdecimal():
                return row[2:4]
        if name == "root":
            return ["0", "0"]
        raise BuildError(f"The image's {os.fsdecode(file)} has no {name!r}.")

    user, _, group = text.partition(":")
    uid, gid = (user, user) if user.isdecimal() else look_up(b"/etc/passwd", user)
    gid = group if group.isdecimal() else look_up(b"/etc/group", group)[0] if group else gid
    if not all(number.isdecimal() and len(number) < 11 and int(number) < 1 << 32 for number in (uid, gid)):
        raise BuildError(f"{text!r:.80} is no possible owner.")
    return int(uid), int(gid)


def _matches(source: Erofs, patterns: list[str]) -> Iterator[tuple[bytes, Node]]:
    """A link that is named is followed, within the source. A pattern with a wildcard may match nothing."""
    for pattern in patterns:
        paths, wild = [b"/"], False
        for part in os.fsencode(pattern).split(b"/"):
            if set(part) & set(b"*?["):
                glob, wild = part.replace(b"[^", b"[!"), True
                listed = ((path, tree.find(source.root, path)) for path in paths)
                paths = [
                    posixpath.join(path, name)
                    for path, node in listed
                    for name in sorted(node.children if node else ())
                    if name == part or fnmatch.fnmatchcase(name, glob)
                ]
            else:
                paths = [posixpath.join(path, part) for path in paths]
        for path in paths:
            if node := tree.find(source.root, path):
                yield posixpath.basename(path), node
            elif not wild:
                raise BuildError(f"There is no {pattern!r} to copy. Is it outside the context, or in .dockerignore?")
