"""The local files of a build."""

import os
import posixpath
import re
import tarfile
import tempfile
from pathlib import Path
from typing import IO

from ..models.errors import InvalidError

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_TOKEN = re.compile(r"\*\*/?|\[\^?[^\]]+\]|\\?.", re.DOTALL)


def read_text(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidError(f"{path} is not in UTF-8; save it again in that encoding.") from None


def pack_context(directory: str, dockerfile: str) -> IO[bytes]:
    """A temporary tar file of all that .dockerignore leaves in. One that is the Dockerfile's own comes first."""
    candidates = f"{dockerfile}.dockerignore", os.path.join(directory, ".dockerignore")
    rules = Rules(next(map(read_text, filter(os.path.exists, candidates)), ""))
    file = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=file, mode="w", format=tarfile.GNU_FORMAT) as archive:
        pending = sorted(os.listdir(directory), reverse=True)
        while pending:
            path = os.path.join(directory, name := pending.pop())
            if not (ignored := rules.ignore(name)):
                archive.add(path, name, recursive=False)
            if (not ignored or rules.may_keep_below(name)) and os.path.isdir(path) and not os.path.islink(path):
                pending += (f"{name}/{child}" for child in sorted(os.listdir(path), reverse=True))
    file.seek(0)
    return file


class Rules:
    """Those of .dockerignore: each starts from the top, takes a directory's contents too, and the last one wins."""

    def __init__(self, text: str) -> None:
        if "\0" in text:
            raise InvalidError(".dockerignore is not in UTF-8; save it again in that encoding.")
        self._rules: list[tuple[bool, re.Pattern[str]]] = []
        self._kept: list[str] = []
        for line in text.splitlines():
            if line.startswith("#") or not (pattern := line.strip().removeprefix("!").strip()):
                continue
            pattern, keeps = posixpath.normpath(pattern).lstrip("/"), line.strip().startswith("!")
            try:
                expression = re.compile("".join(map(_translate, _TOKEN.findall(pattern))) + "(?:/.*)?", re.DOTALL)
            except re.error:
                raise InvalidError(f".dockerignore has a malformed pattern: {line!r:.100}") from None
            self._rules.append((not keeps, expression))
            if keeps:
                self._kept.append(re.split(r"[*?\[\\]", pattern)[0])

    def ignore(self, name: str) -> bool:
        return next((ignores for ignores, pattern in reversed(self._rules) if pattern.fullmatch(name)), False)

    def may_keep_below(self, directory: str) -> bool:
        return any(start.startswith(f"{directory}/") or f"{directory}/".startswith(start) for start in self._kept)


def _translate(token: str) -> str:
    if token.startswith("[") and len(token) > 1:
        return token
    return _WILDCARDS.get(token) or re.escape(token[-1])
