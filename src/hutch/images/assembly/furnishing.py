"""Adds to an image what the agent needs: its own Python, and the places that it mounts on and writes to."""

import os
import stat
from pathlib import Path

from ...guest.system import PRIVATE, TMP_PLACEHOLDER, WORKSPACE
from ...models.errors import BuildError
from . import tree
from .copying import Copy
from .erofs import Erofs
from .tree import Node

_PRIVATE = os.fsencode(PRIVATE.lstrip("/"))
_DIRECTORIES = {b"etc": 0o755, b"run": 0o755, b"tmp": 0o1777, b"proc": 0o555, b"sys": 0o555, b"dev": 0o755}
_FILES = (b"/etc/hosts", b"/etc/hostname", b"/etc/resolv.conf", os.fsencode(TMP_PLACEHOLDER))


def furnish(image: Erofs, base: Path, workdir: str, new_interpreter: bool) -> None:
    root = image.root
    for name, mode in _DIRECTORIES.items():
        if not _leads_to(root, name, stat.S_IFDIR):
            root.children[name] = tree.new_directory(mode)
    for path in _FILES:
        if not _leads_to(root, path, stat.S_IFREG):
            tree.directory(root, os.path.dirname(path)).children[os.path.basename(path)] = Node(stat.S_IFREG | 0o644)
    if not tree.find(root, os.fsencode(workdir)):
        # Whoever the image's user is, it has to be able to work in a directory that the image did not ask for.
        tree.directory(root, os.fsencode(workdir)).mode = stat.S_IFDIR | (0o777 if workdir == WORKSPACE else 0o755)
    if new_interpreter or _PRIVATE not in root.children:
        root.children.pop(_PRIVATE, None)
        source = Erofs(base, only=_PRIVATE)
        Copy(image, source).merge(source.root, b"/")


def _leads_to(root: Node, path: bytes, kind: int) -> bool:
    try:
        return (found := tree.find(root, path)) is not None and stat.S_IFMT(found.mode) == kind
    except BuildError:  # A loop of links.
        return False
