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
_DISTRUSTED = "distrusted"
_MOST_LAYERS, _PIECE = 16, 128 << 10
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


def add_layer(directory: Path, source: int, size: int, ranges: Iterable[layers.Range] | None, base: int = 0) -> None:
    """All or nothing. Without `ranges` it is of the whole memory, and replaces the others, which must be distrusted."""
    earlier, whole = _layers(directory), ranges is None
    number = int(earlier[-1].name.split("-")[1]) + 1 if earlier else 0
    try:
        layers.write(
            directory / _DRAFT, source, size, _not_zeros(source, size, base) if ranges is None else ranges, base
        )
        (directory / _DRAFT).rename(directory / _LAYER.format(number, checksum(directory / _DRAFT)))
    finally:
        (directory / _DRAFT).unlink(missing_ok=True)
    for layer in earlier * whole:
        layer.unlink()
    (directory / _DISTRUSTED).unlink(missing_ok=True)


def distrust(directory: Path) -> None:
    """Its layers lack some changes, until the next is added."""
    (directory / _DISTRUSTED).touch()


def is_distrusted(directory: Path) -> bool:
    return (directory / _DISTRUSTED).exists()


def can_build_on(directory: Path) -> bool:
    """Also False if a layer has been damaged, which every later save would inherit."""
    with contextlib.suppress(OSError):
        return not is_distrusted(directory) and all(each.name.endswith(checksum(each)) for each in _layers(directory))
    return False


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


def _not_zeros(source: int, size: int, base: int) -> list[layers.Range]:
    zeros = bytes(_PIECE)
    return layers.joined(
        (at, at + _PIECE) for at in range(0, size, _PIECE) if os.pread(source, _PIECE, base + at) != zeros
    )


def _link_layers(source: Path, destination: Path) -> None:
    for layer in _layers(source):
        os.link(layer, destination / layer.name)


def _layers(directory: Path) -> list[Path]:
    return sorted(directory.glob("memory-*"))
