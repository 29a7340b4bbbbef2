"""Splits a Dockerfile into stages and instructions."""

import contextlib
import difflib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...models.errors import BuildError

MAX_INSTRUCTIONS, MAX_STAGES = 1000, 100
# These say how a container is to be run, which is for a sandbox's caller to say.
WITHOUT_EFFECT = {"CMD", "ENTRYPOINT", "EXPOSE", "HEALTHCHECK", "LABEL", "MAINTAINER", "STOPSIGNAL"}
_FLAGS = {
    "FROM": {"platform"},
    "RUN": {"mount", "network"},
    "COPY": {"from", "chown", "chmod", "link"},
    "ADD": {"chown", "chmod", "link"},
    **{keyword: set[str]() for keyword in ("ARG", "ENV", "SHELL", "USER", "VOLUME", "WORKDIR")},
}
# Escapes, quoted text and arithmetic are matched only so that a `<<` in them is passed over.
_PASSED_OVER = r"""\\.|'[^']*+'?|"(?:[^"\\]|\\.)*+"?|\$\(\([^)]*+"""
_HEREDOC = re.compile(rf"""{_PASSED_OVER}|(?<!\S)\d*+<<(-?)\s*+(["']?)([A-Za-z_][\w.-]*+)\2""")


@dataclass
class Heredoc:
    name: str
    text: str
    expands: bool


@dataclass
class Instruction:
    """`source` is all that follows its flags, heredocs included, and `text` the first line of that."""

    line: int
    keyword: str
    text: str
    source: str
    flags: list[tuple[str, str]] = field(default_factory=list)
    heredocs: list[Heredoc] = field(default_factory=list)

    def __str__(self) -> str:
        return " ".join([self.keyword, *(f"--{name}={value}" for name, value in self.flags), *self.text.split()])

    @property
    def where(self) -> str:
        return f"Dockerfile, line {self.line}: "

    @property
    def without_heredocs(self) -> str:
        return _HEREDOC.sub(lambda found: "" if found[3] else found[0], self.text)

    @property
    def as_list(self) -> list[str] | None:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(words := json.loads(self.text), list) and all(isinstance(word, str) for word in words):
                return words
        return None


@dataclass
class Dockerfile:
    """`preamble` has the ARGs before the first FROM, and each stage starts with its own."""

    escape: str
    preamble: list[Instruction]
    stages: list[list[Instruction]]


def parse(text: str) -> Dockerfile:
    if "\0" in text:
        raise BuildError("The Dockerfile is not in UTF-8; save it again in that encoding.")
    lines = re.split(r"\r\n|\n|\r", text.removeprefix("\ufeff"))
    parsed = Dockerfile("\\", [], [])
    for line in lines:
        if not (directive := re.match(r"\s*+#\s*+(\w++)\s*+=(.*)", line)):
            break
        if directive[1].lower() == "escape" and directive[2].strip() == "`":
            parsed.escape = "`"
    for count, instruction in enumerate(_instructions(enumerate(lines, 1), parsed.escape)):
        if count >= MAX_INSTRUCTIONS or len(parsed.stages) > MAX_STAGES:
            raise BuildError(f"The Dockerfile has more than {MAX_INSTRUCTIONS} instructions or {MAX_STAGES} stages.")
        if instruction.keyword == "FROM":
            parsed.stages.append([])
        elif not parsed.stages and instruction.keyword != "ARG":
            raise BuildError(f"{instruction.where}only ARG may come before the first FROM.")
        (parsed.stages[-1] if parsed.stages else parsed.preamble).append(instruction)
    if not parsed.stages:
        raise BuildError("The Dockerfile has no FROM.")
    return parsed


def _instructions(lines: Iterator[tuple[int, str]], escape: str) -> Iterator[Instruction]:
    pieces: list[str] = []
    first = 0
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        first = first if pieces else number
        if line.rstrip().endswith(escape) and not line.rstrip().endswith(2 * escape):
            pieces.append(line.rstrip()[:-1])
        else:
            yield _instruction(first, "".join(pieces) + line, lines)
            pieces = []
    if "".join(pieces).strip():
        yield _instruction(first, "".join(pieces), lines)


def _instruction(number: int, line: str, following: Iterator[tuple[int, str]]) -> Instruction:
    keyword, text = [*line.split(None, 1), ""][:2]
    made = Instruction(number, keyword.upper(), text.strip(), "")
    if made.keyword in WITHOUT_EFFECT:
        return made
    if made.keyword not in _FLAGS:
        nearest = difflib.get_close_matches(made.keyword[:20], [*_FLAGS, *WITHOUT_EFFECT], 1)
        hint = "" if made.keyword == "ONBUILD" or not nearest else f" Did you mean {nearest[0]}?"
        raise BuildError(f"{made.where}{keyword!r:.50} is not an instruction that Hutch supports.{hint}")
    while flag := re.match(r"--([\w-]+)(?:=(\S*))?\s*", made.text):
        if flag[1] not in _FLAGS[made.keyword] or len(made.flags) > 64:
            raise BuildError(f"{made.where}Hutch does not support {made.keyword} --{flag[1]:.50}.")
        if flag[1] == "mount" and ("type=cache" not in (flag[2] or "").split(",") or "from=" in flag[2]):
            raise BuildError(f"{made.where}Hutch does not support RUN --mount, except for an empty cache.")
        made.flags.append((flag[1], flag[2] or ""))
        made.text = made.text[flag.end() :]
    if not made.text:
        raise BuildError(f"{made.where}{made.keyword} needs an argument.")
    source = [made.text]
    may_have_heredocs = made.keyword in ("RUN", "COPY", "ADD") and made.as_list is None
    for strips, quote, name in _HEREDOC.findall(made.text) if may_have_heredocs else []:
        body: list[str] = []
        for _, raw in following if name else ():
            source.append(raw)
            if (raw := raw.lstrip("\t") if strips else raw) == name:
                made.heredocs.append(Heredoc(name, "".join(body), not quote))
                break
            body.append(raw + "\n")
        else:
            if name:
                raise BuildError(f"{made.where}no line closes the heredoc {name}.")
    made.source = "\n".join(source)
    return made
