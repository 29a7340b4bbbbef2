"""Third parties' code for the browser, taken from their npm packages into the cache."""

import base64
import hashlib
import io
import tarfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from ...host.cache import Cache, content_key
from ...models.errors import HostError

_SECONDS, _LARGEST = 60, 32 << 20


@dataclass(frozen=True)
class _Package:
    """`files` go from the name that each is served by to its path in the package."""

    name: str
    version: str
    sha512: str
    files: dict[str, str]


_PACKAGES = [
    _Package(
        "preact",
        "11.3.1",
        "LYBONQanuHO4xFk76Si0SwcLI4myGBcRo9pO/DVT3j9OBUQw/JfYgR5rLoAIQYF+oREtJtKHFMiGCPQid9mZFg==",
        {"preact.js": "dist/preact.mjs", "hooks.js": "hooks/dist/hooks.mjs"},
    ),
    _Package(
        "htm",
        "3.1.1",
        "983Vyg8NwUE7JkZ6NmOqpCZ+sh1bKv2iYTlUkzlWmA5JD2acKoxd4KVxbMmxX/85mtfdnDmTFoNKcg5DGAvxNQ==",
        {"htm.js": "dist/htm.mjs"},
    ),
    _Package(
        "@xterm/xterm",
        "6.0.0",
        "TQwDdQGtwwDt+2cgKDLn0IRaSxYu1tSUjgKarSDkUM0ZNiSRXFpjxEsvc/Zgc5kq5omJ+V0a8/kIM2WD3sMOYg==",
        {"xterm.js": "lib/xterm.mjs", "xterm.css": "css/xterm.css"},
    ),
    _Package(
        "@xterm/addon-fit",
        "0.11.0",
        "jYcgT6xtVYhnhgxh3QgYDnnNMYTcf8ElbxxFzX0IZo+vabQqSPAjC3c1wJrKB5E19VwQei89QCiZZP86DCPF7g==",
        {"fit.js": "lib/addon-fit.mjs"},
    ),
]


def vendored(cache: Cache, registry: str) -> Path:
    """A directory with all their files."""

    def download(out: Path) -> None:
        for package in _PACKAGES:
            with tarfile.open(fileobj=io.BytesIO(_tarball(package, registry))) as archive:
                for name, path in package.files.items():
                    archive.extract(archive.getmember(f"package/{path}").replace(name=name), out, filter="data")

    return cache.entry(f"dashboard-{content_key(repr(_PACKAGES))}", download)


def _tarball(package: _Package, registry: str) -> bytes:
    url = f"{registry.rstrip('/')}/{package.name}/-/{package.name.rpartition('/')[2]}-{package.version}.tgz"
    try:
        with urllib.request.urlopen(url, timeout=_SECONDS) as reply:
            content: bytes = reply.read(_LARGEST)
    except OSError as error:
        advice = "See `proxy` and `ca_files` under [network], or name a mirror as `npm_registry` under [tasks]."
        raise HostError(f"The dashboard needs {url}, which cannot be downloaded: {error}. {advice}") from error
    if hashlib.sha512(content).digest() != base64.b64decode(package.sha512):
        raise HostError(f"{url} does not have the hash that Hutch expects, so the dashboard does not use it.")
    return content
