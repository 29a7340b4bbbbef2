"""A guest's memory in files.

Each save adds a layer with the pages that have changed, and links to those before it. To be restored, the layers are
stacked into one file, which all the guests that start from them map copy-on-write.
"""

import contextlib
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from pathlib import Path

from ...host.checksums import checksum
from . import layers

STACKED = "memory"
# With its number and its checksum.
_LAYER, _DRAFT = "memory-{:09}-{}", "new-layer"
_MOST_LAYERS = 16
# For the guest's kernel and agent, which do not count against the limit. The kernel's part grows with the whole.
_RESERVE, _SHARE_FOR_PAGE_TABLES = 128 << 20, 48
_GRAIN = 2 << 20


def ram_for(limit: int) -> int:
    return (limit + limit // _SHARE_FOR_PAGE_TABLES + _RESERVE) // _GRAIN * _GRAIN


class Stack:
    """The stacked layers of one saved state. The file lasts for as long as some machine has a link to it."""

    _in_use = weakref.WeakValueDictionary[Path, "Stack"]()

    def __init__(self, state: Path) -> None:
        self._state, self._links, self._lock = state, [state / STACKED], threading.Lock()

    @classmethod
    def of(cls, state: Path) -> Stack:
        return cls._in_use.setdefault(state, cls(state))

    def give_to(self, directory: Path) -> None:
        """Also gives it the layers, for its own saves to build on."""
        _link_layers(self._state, directory)
        with self._lock:
            while self._links:
                with contextlib.suppress(FileNotFoundError):
                    os.link(self._links[-1], directory / STACKED)
                    break
                self._links.pop()
            else:
                stack_layers(directory)
            self._links.append(directory / STACKED)


def stack_layers(directory: Path) -> None:
    with (directory / STACKED).open("xb") as whole:
        os.fchmod(whole.fileno(), 0o444)
        stack_into(directory, whole.fileno())


def stack_into(directory: Path, whole: int) -> None:
    layers.stack(_layers(directory), whole)


def add_layer(directory: Path, source: int, size: int, ranges: Iterable[layers.Range], base: int = 0) -> None:
    """All or nothing."""
    try:
        layers.write(directory / _DRAFT, source, size, ranges, base)
        last = max((int(layer.name.split("-")[1]) for layer in _layers(directory)), default=-1)
        (directory / _DRAFT).rename(directory / _LAYER.format(last + 1, checksum(directory / _DRAFT)))
    finally:
        (directory / _DRAFT).unlink(missing_ok=True)


def can_build_on(directory: Path) -> bool:
    """False if a layer has been damaged, which every later save would inherit. The next must then have all pages."""
    try:
        return all(layer.name.endswith(checksum(layer)) for layer in _layers(directory))
    except OSError:
        return False


def keep_the_last(directory: Path) -> None:
    for layer in _layers(directory)[:-1]:
        layer.unlink()


def hand_over(directory: Path, size: int, into: Path) -> None:
    """Links a machine's layers into a saved state. The first stays as it is, since so many states share it."""
    later = _layers(directory)[1:]
    if len(later) >= _MOST_LAYERS or sum(layer.stat().st_size for layer in later[:-1]) > size:
        with tempfile.TemporaryFile(dir=directory) as merged:
            layers.stack(later, merged.fileno())
            add_layer(directory, merged.fileno(), size, layers.covered(later))
        for layer in later:
            layer.unlink()
    _link_layers(directory, into)


def _link_layers(source: Path, destination: Path) -> None:
    for layer in _layers(source):
        os.link(layer, destination / layer.name)


def _layers(directory: Path) -> list[Path]:
    return sorted(directory.glob("memory-*"))
