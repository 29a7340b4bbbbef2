"""Applies layers to an image. Devices, pipes and extended attributes are left out, as gVisor cannot use them there."""

import os
import posixpath
import stat
import tarfile
from collections.abc import Iterator
from decimal import Decimal

from ...guest.tree import MAX_DEPTH
from ...models.errors import BuildError
from . import tree
from .erofs import Erofs
from .streams import TarStream
from .tree import Node, Owner

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_LONGEST_PATH, _LATEST = 4095, Decimal((1 << 63) - 1)


def apply_layer(image: Erofs, layer: TarStream) -> None:
    """An OCI layer, whose whiteouts hide what earlier layers had but never its own entries."""
    own: set[tuple[Node, bytes]] = set()
    cleared: set[Node] = set()
    for member, content in layer:
        above, name = posixpath.split(_path(member.name))
        if not name.startswith(_WHITEOUT):
            own.add((_add(image, b"", member, content), name))
        elif not (parent := tree.find(image.root, above)):
            continue
        elif name == _OPAQUE:
            _clear(parent, own, cleared)
        elif (hidden := name.removeprefix(_WHITEOUT)) in parent.children:
            _hide(parent, hidden, own, cleared)


def apply_archive(image: Erofs, archive: TarStream, under: bytes = b"", owner: Owner | None = None) -> None:
    """A plain tar."""
    for member, content in archive:
        member.uid, member.gid = owner or (member.uid, member.gid)
        _add(image, under, member, content)


def apply_delta(image: Erofs, delta: TarStream) -> None:
    """What `guest.delta` writes."""
    # Each directory so far, and the children that it had before.
    directories: dict[bytes, tuple[Node, dict[bytes, Node]]] = {}
    for member, content in delta:
        above, name = posixpath.split(path := _path(member.name))
        if path == b"/":
            parent, before, name = Node(0), {b"/": image.root}, b"/"
        elif above in directories and path not in directories and path.count(b"/") <= MAX_DEPTH:
            parent, before = directories[above]
        else:
            raise BuildError(f"{tree.shown(path)} is out of place among the sandbox's files, or is too deep.")
        old = before.get(name)
        if member.islnk() and member.linkname == member.name:
            node = old
        elif member.isdir():
            node = _stamped(old if old and old.is_directory else tree.new_directory(), member)
            directories[path], node.children = (node, node.children), {}
        else:
            node = _leaf(image, b"", member, content)
        if node:
            parent.children[tree.checked(name)] = node


def _add(image: Erofs, under: bytes, member: tarfile.TarInfo, content: Iterator[bytes]) -> Node:
    """Returns the directory that it went into."""
    above, name = posixpath.split(_path(member.name))
    parent = tree.directory(image.root, under + above)
    if not name:
        return _stamped(parent, member) if member.isdir() else parent
    old = parent.children.get(name)
    if member.isdir():
        node = _stamped(old if old and old.is_directory else tree.new_directory(), member)
    else:
        node = _leaf(image, under, member, content)
    parent.children[tree.checked(name)] = node
    return parent


def _leaf(image: Erofs, under: bytes, member: tarfile.TarInfo, content: Iterator[bytes]) -> Node:
    if member.isreg():
        return image.store(_stamped(Node(stat.S_IFREG), member), content)
    if member.issym():
        if not 0 < len(target := os.fsencode(member.linkname)) <= _LONGEST_PATH or b"\0" in target:
            raise BuildError(f"{member.name!r:.200} is a link with no possible target.")
        return _stamped(Node(stat.S_IFLNK, target=target), member)
    if member.islnk():
        above, name = posixpath.split(_path(member.linkname))
        parent = tree.find(image.root, under + above)
        if not (original := parent and parent.children.get(name)) or original.is_directory:
            raise BuildError(f"{member.name!r:.200} is a hard link to {member.linkname!r:.200}, which is no file.")
        return original
    return Node(stat.S_IFIFO)  # It hides and can be linked to as any other, until the image is written.


def _stamped(node: Node, member: tarfile.TarInfo) -> Node:
    if not (0 <= member.uid < 1 << 32 and 0 <= member.gid < 1 << 32):
        raise BuildError(f"{member.name!r:.200} has no possible owner.")
    node.mode, node.uid, node.gid = stat.S_IFMT(node.mode) | stat.S_IMODE(member.mode), member.uid, member.gid
    # A float would lose the nanoseconds.
    seconds = Decimal(member.pax_headers.get("mtime", member.mtime))
    node.modified = int(min(max(seconds * 10**9, -_LATEST), _LATEST))
    return node


def _path(name: str) -> bytes:
    """From the root, which `..` cannot leave."""
    if len(path := os.fsencode(name)) > _LONGEST_PATH:
        raise BuildError(f"{name!r:.200} is too long a path.")
    return b"/" + posixpath.normpath(b"/" + path).lstrip(b"/")


def _clear(directory: Node, own: set[tuple[Node, bytes]], cleared: set[Node]) -> None:
    if directory not in cleared:
        cleared.add(directory)
        for name in list(directory.children):
            _hide(directory, name, own, cleared)


def _hide(directory: Node, name: bytes, own: set[tuple[Node, bytes]], cleared: set[Node]) -> None:
    if (child := directory.children[name]).is_directory:
        _clear(child, own, cleared)
    if (directory, name) not in own and not child.children:
        del directory.children[name]
