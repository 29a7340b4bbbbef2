"""Names of images, which follow Docker's rules."""

import re

from .errors import InvalidError

DOCKER_HUB = "docker.io"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_HOST = r"(?:[A-Za-z0-9][A-Za-z0-9.-]*|\[[0-9A-Fa-f:]+\])(?::\d{1,5})?"
_REST = rf"(?P<path>{_COMPONENT}(?:/{_COMPONENT})*)(?P<tag>:\w[\w.-]{{0,127}})?(?P<digest>@sha256:[0-9a-f]{{64}})?"


def image_name(reference: str) -> str:
    """The shortest way to write it: `docker.io/library/debian:latest` is `debian`."""
    registry, rest = split_registry(reference)
    valid = len(reference) <= 255 and re.fullmatch(_HOST, registry, re.ASCII)
    if not (parts := valid and re.fullmatch(_REST, rest, re.ASCII)):
        advice = "write one such as ghcr.io/acme/app:1.2, in lower case and with no https://"
        raise InvalidError(f"{reference!r:.80} is not an image's name; {advice}")
    path, tag, digest = parts["path"], parts["tag"] or "", parts["digest"] or ""
    if registry != DOCKER_HUB or split_registry(path)[1] != path:
        path = f"{registry}/{path}"
    elif path.count("/") == 1:
        path = path.removeprefix("library/")
    return path + (digest or tag.removesuffix(":latest"))


def split_registry(name: str) -> tuple[str, str]:
    first, slash, rest = name.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        return DOCKER_HUB if first in ("index.docker.io", "registry-1.docker.io") else first, rest
    return DOCKER_HUB, name
