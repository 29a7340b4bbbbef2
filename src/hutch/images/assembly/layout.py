"""Finds an image's configuration and layers in an OCI layout, or in an archive of one or of `docker save`."""

import json
import posixpath
import re
import shutil
import tarfile
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from ...models.errors import BuildError
from ..base import ARCHITECTURE
from .streams import decompressed

_LONGEST_JSON = 4 << 20
_MOST_FILES, _MOST_LAYERS, _DEEPEST_INDEX = 10_000, 500, 4
_NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")


class Layout:
    """`name` is what the image calls itself, if anything."""

    def __init__(self, path: Path) -> None:
        self._find = _in_directory(path) if path.is_dir() else _in_archive(path)
        self.name: str | None = None
        if self._find("manifest.json"):
            image = _the_one(self._json("manifest.json"))
            self.name = (image.get("RepoTags") or [None])[0]
            config, self.layers = image["Config"], list(image["Layers"] or [])
        elif self._find("index.json"):
            image = self._manifest(self._json("index.json"))
            config, self.layers = _blob(image["config"]), [_blob(layer) for layer in image["layers"] or []]
        else:
            hint = "Write one with `docker save` or `podman save`; `docker export` writes something else."
            raise BuildError(f"The archive holds no image: it has neither index.json nor manifest.json. {hint}")
        self.config = self._json(config)
        if len(self.layers) > _MOST_LAYERS:
            raise BuildError(f"The image has more than {_MOST_LAYERS} layers.")
        check_platform(self.config)

    def open(self, name: str) -> IO[bytes]:
        if not (file := self._find(posixpath.normpath(name))):
            raise BuildError(f"The image lacks {name!r:.200}.")
        return file

    def _json(self, name: str) -> Any:
        with self.open(name) as file:
            if len(text := file.read(_LONGEST_JSON + 1)) > _LONGEST_JSON:
                raise BuildError(f"The image's {name!r:.200} is too large.")
        return json.loads(text)

    def _manifest(self, index: Any) -> Any:
        ours = {"os": "linux", "architecture": ARCHITECTURE}
        for _ in range(_DEEPEST_INDEX):
            fitting = [each for each in index["manifests"] if ours.items() <= each.get("platform", ours).items()]
            fitting = list({each["digest"]: each for each in fitting}.values())  # It may have more than one tag.
            # Several that name this platform are its variants, of which the first is the plainest.
            chosen = fitting[0] if fitting and "platform" in fitting[0] else _the_one(fitting)
            names = [chosen.get("annotations", {}).get(key, "") for key in _NAME_ANNOTATIONS]
            self.name = self.name or next((name for name in names if ":" in name or "/" in name), None)
            index = self._json(_blob(chosen))
            if "manifests" not in index:
                return index
        raise BuildError("The image's indexes are nested too deeply.")


def check_platform(config: dict[str, Any]) -> None:
    if (built_for := f"{config.get('os')}/{config.get('architecture')}") != f"linux/{ARCHITECTURE}":
        raise BuildError(f"The image is for {built_for:.50}, and this host is linux/{ARCHITECTURE}.")


def _the_one(images: list[dict[str, Any]]) -> dict[str, Any]:
    if len(images) != 1:
        raise BuildError(f"The archive has {len(images)} images for linux/{ARCHITECTURE}; save one at a time.")
    return images[0]


def _blob(descriptor: dict[str, Any]) -> str:
    if not re.fullmatch(r"sha(256|512):[0-9a-f]+", digest := descriptor["digest"]):
        raise BuildError(f"{digest!r:.100} is not a digest.")
    return f"blobs/{digest.replace(':', '/')}"


def _in_directory(path: Path) -> Callable[[str], IO[bytes] | None]:
    return lambda name: (path / name).open("rb") if (path / name).exists() else None


def _in_archive(path: Path) -> Callable[[str], IO[bytes] | None]:
    file: IO[bytes] = path.open("rb")
    if (plain := decompressed(file)) is not file:  # Its members are not read in order.
        file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115
        shutil.copyfileobj(plain, file)
        file.seek(0)
    archive = tarfile.TarFile(fileobj=file)
    members: dict[str, tarfile.TarInfo] = {}
    for count, member in enumerate(archive):
        if count >= _MOST_FILES:
            raise BuildError(f"The archive has more than {_MOST_FILES} files, so it is no image's.")
        members[posixpath.normpath(member.name)] = member
    return lambda name: archive.extractfile(members[name]) if name in members else None
