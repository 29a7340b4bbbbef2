"""Does one job, which it reads as JSON. Each line that it writes has `progress`, an `error` or the `result`."""

import errno
import json
import lzma
import os
import stat
import sys
import tarfile
import zlib
from compression import zstd
from pathlib import Path
from typing import Any

from ...models.errors import BuildError, HostError, HutchError, disk_full
from . import tree
from .copying import Copy, find_owner, fingerprint, landing
from .erofs import Erofs, Outline
from .furnishing import furnish
from .layers import apply_archive, apply_delta, apply_layer
from .layout import Layout
from .streams import TarStream

# What the standard library's readers make of input that is not what it claims to be.
_MALFORMED = (
    *(tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError, EOFError, ArithmeticError),
    *(ValueError, LookupError, TypeError, AttributeError, RecursionError, MemoryError),
)


class Job:
    def __init__(self, base: str, limit: int) -> None:
        self._base, self._limit = Path(base), limit

    def convert(self, layout: str, image: str) -> object:
        """Returns the image's own name and its configuration."""
        source, made = Layout(Path(layout)), Erofs(Path(image), writable=True)
        digests = source.config["rootfs"]["diff_ids"] or []
        for number, (name, digest) in enumerate(zip(source.layers, digests, strict=True), 1):
            _say(progress=f"Converting layer {number} of {len(digests)}")
            apply_layer(made, layer := TarStream(source.open(name), self._limit, hashed=True))
            if layer.digest() != digest:
                raise BuildError(f"Layer {number} does not match its digest, so it is damaged or incomplete.")
        furnish(made, self._base, (source.config.get("config") or {}).get("WorkingDir") or "/workspace", True)
        made.finish()
        return {"name": source.name, "config": source.config}

    def assemble(
        self, image: str, parent: str | None, steps: list[dict[str, Any]], workdir: str | None, new_interpreter: bool
    ) -> None:
        """Extends `image`, which starts as a copy of `parent` if there is one. With a `workdir`, it is fit to boot."""
        made = Erofs.copy(Path(parent), Path(image)) if parent else Erofs(Path(image), writable=True)
        for step in steps:
            where = step.pop("where", "")
            try:
                getattr(self, f"_{step.pop('action')}")(made, **step)
            except BuildError as error:
                raise BuildError(f"{where}{error}") from None
        if workdir:
            furnish(made, self._base, workdir, new_interpreter)
        made.finish()

    def check(self, parent: str, delta: str) -> None:
        """Fails if `assemble` would."""
        self._delta(outline := Outline(Path(parent)), delta)
        furnish(outline, self._base, "/", False)
        outline.finish()
        if outline.size > self._limit:
            raise OSError(errno.EFBIG, "too large")

    def fingerprint(self, source: str, patterns: list[str]) -> str:
        return fingerprint(Erofs(Path(source)), patterns)

    def _delta(self, image: Erofs, path: str) -> None:
        with open(path, "rb") as file:
            apply_delta(image, TarStream(file, self._limit))

    def _archive(self, image: Erofs, path: str) -> None:
        with open(path, "rb") as file:
            apply_archive(image, TarStream(file, self._limit), owner=(0, 0))

    def _copy(
        self, image: Erofs, source: str, patterns: list[str], to: str, owner: str, mode: int | None, unpack: bool
    ) -> None:
        copy = Copy(image, Erofs(Path(source)), find_owner(image, owner) if owner else None, mode)
        copy.matches(patterns, to, self._limit * unpack)

    def _write(self, image: Erofs, name: str, text: str, to: str, owner: str, mode: int | None) -> None:
        above, last = landing(image, os.fsencode(to), os.fsencode(name))
        ids = find_owner(image, owner or "0")
        file = image.store(tree.Node(stat.S_IFREG | (0o644 if mode is None else mode), *ids), [os.fsencode(text)])
        tree.directory(image.root, above, ids).children[tree.checked(last)] = file

    def _mkdir(self, image: Erofs, path: str, owner: str) -> None:
        if not (found := tree.find(image.root, os.fsencode(path))) or not found.is_directory:
            tree.directory(image.root, os.fsencode(path), find_owner(image, owner or "0"))


def _say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def _explain(error: Exception) -> HutchError:
    if isinstance(error, HutchError):
        return error
    if isinstance(error, OSError) and error.errno:
        if error.errno == errno.EFBIG:
            return BuildError("The image is over `max_size`, which is set under [images].")
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return disk_full() if full else HostError(f"The image cannot be made: {error}")
    detail = f"{error} is missing" if isinstance(error, KeyError) else str(error) or type(error).__name__
    return BuildError(f"The image or one of its layers is malformed or incomplete: {detail:.300}")


def main() -> None:
    request = json.load(sys.stdin)
    try:
        _say(result=getattr(Job(request["base"], request["limit"]), request["job"])(**request["arguments"]))
    except (HutchError, OSError, *_MALFORMED) as error:
        _say(error=_explain(error).to_problem())


main()
