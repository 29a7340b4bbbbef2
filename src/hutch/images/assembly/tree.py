"""An image's names and their attributes."""

import os
import stat
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...guest.tree import MAX_DEPTH
from ...models.errors import BuildError

LONGEST_NAME, _MOST_LINKS = 255, 40
Owner = tuple[int, int]


@dataclass(slots=True, eq=False)
class Node:
    """A directory, a symbolic link or a file, whose content starts at `block`. Hard links share one."""

    mode: int
    uid: int = 0
    gid: int = 0
    modified: int = field(default_factory=time.time_ns)
    size: int = 0
    block: int = 0
    target: bytes = b""
    children: dict[bytes, Node] = field(default_factory=dict)

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


def new_directory(mode: int = 0o755, owner: Owner = (0, 0)) -> Node:
    return Node(stat.S_IFDIR | mode, *owner)


def find(root: Node, path: bytes) -> Node | None:
    """Follows links as a process with this root would."""
    return _walk(root, path, None)


def directory(root: Node, path: bytes, owner: Owner = (0, 0)) -> Node:
    """Makes it and its parents if they are missing."""
    if not (found := _walk(root, path, owner)) or not found.is_directory:
        raise BuildError(f"{shown(path)} is not a directory.")
    return found


def checked(name: bytes) -> bytes:
    if not 0 < len(name) <= LONGEST_NAME or b"\0" in name or name in (b".", b".."):
        raise BuildError(f"{shown(name)} cannot be a file's name.")
    return name


def descendants(top: Node) -> Iterator[tuple[Node, bytes, Node]]:
    """Each with its directory and its name, after that directory and in order of name."""
    pending = [top]
    while pending:
        parent = pending.pop()
        for name, child in sorted(parent.children.items()):
            yield parent, name, child
            if child.is_directory:
                pending.append(child)


def shown(path: bytes) -> str:
    return repr(os.fsdecode(path[:200]))


def _walk(root: Node, path: bytes, maker: Owner | None) -> Node | None:
    trail, pending, links = [root], path.split(b"/")[::-1], 0
    while pending:
        if not trail[-1].is_directory:
            return None
        if (name := pending.pop()) == b"..":
            del trail[max(len(trail) - 1, 1) :]
        elif name not in (b"", b"."):
            if not (node := trail[-1].children.get(name)):
                if not maker:
                    return None
                node = trail[-1].children[checked(name)] = new_directory(owner=maker)
            if stat.S_ISLNK(node.mode):
                if (links := links + 1) > _MOST_LINKS:
                    raise BuildError(f"{shown(path)} has too many levels of symbolic links.")
                pending += node.target.split(b"/")[::-1]
                del trail[1 if node.target.startswith(b"/") else len(trail) :]
            elif len(trail) > MAX_DEPTH:
                raise BuildError(f"{shown(path)} is more than {MAX_DEPTH} directories deep.")
            else:
                trail.append(node)
    return trail[-1]
