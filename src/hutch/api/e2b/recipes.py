"""A template's steps as a Dockerfile."""

import json
import re
from typing import Annotated, Literal

from pydantic import Field

from ...models.errors import InvalidError
from .catalog import HOME, USER
from .errors import Unsupported
from .routing import Message

# Variables of the image, so that a template which is built on it inherits them.
START, READY = "E2B_START_COMMAND", "E2B_READY_COMMAND"
SHELL = ["/bin/bash", "-l", "-c"]
# Every command has a login shell, which would lose the PATH that the image or the caller has set.
_PREPARE = f"""\
[ ! -f /etc/profile ] || sed -i -E 's,^( *)(export )?PATH="?/[^$]*$,\\1:,' /etc/profile
grep -q '^{USER}:' /etc/passwd || {{
  id=1000
  while cut -d: -f3 /etc/passwd /etc/group | grep -qx $id; do id=$((id + 1)); done
  echo {USER}:x:$id:$id::{HOME}:/bin/bash >>/etc/passwd
  echo {USER}:x:$id: >>/etc/group
  mkdir -p {HOME} && chown $id:$id {HOME}
}}"""
_ARGUMENTS = {"RUN": (1, 2), "COPY": (2, 3, 4), "WORKDIR": (1,), "USER": (1,)}


class Step(Message):
    type: Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
    args: Annotated[list[str], Field(max_length=2048)] = []
    files_hash: str | None = None
    force: bool | None = None
    force_upload: bool | None = None  # Files are uploaded for every build.


class Recipe:
    """`steps` has the step that each line is from, as the SDKs name it."""

    def __init__(self, parent: str, user: str | None) -> None:
        """`user` is the parent's, if that was built as a template."""
        self.args: dict[str, str] = {}
        self.steps: list[str] = []
        self._lines: list[str] = []
        self._user, self._step = user or USER, "base"
        self._write(f"FROM {parent}")
        if not user:
            self._write(
                "USER root", f"RUN {json.dumps(['/bin/sh', '-c', _PREPARE])}", f"USER {USER}", f"WORKDIR {HOME}"
            )

    @property
    def dockerfile(self) -> str:
        return "\n".join(self._lines)

    def add(self, number: int, step: Step) -> None:
        self._step, args = str(number), step.args
        if len(args) not in _ARGUMENTS.get(step.type, range(0, len(args) + 1, 2)):
            raise InvalidError(f"step {number}: {step.type} cannot have {len(args)} arguments")
        match step.type:
            case "RUN":
                user = _word(args[1]) if args[1:] else self._user
                self._write(f"USER {user}", f"RUN {json.dumps([*SHELL, args[0]])}", f"USER {self._user}")
            case "COPY":
                source, destination, owner, mode = [*args, "", ""][:4]
                if re.search(r"\*\*|\{.*,.*\}", source):
                    raise Unsupported(f"the pattern {source!r:.80}; copy its directory, and ignore what is not wanted")
                flags = f"--chown={_word(owner or self._user)}" + (f" --chmod={_word(mode)}" if mode else "")
                self._write(f"COPY {flags} {json.dumps([_literal(source), _literal(destination)])}")
            case "ENV":
                for name, value in zip(args[::2], args[1::2], strict=True):
                    self._set(name, value, expand="\n" not in value)
            case "WORKDIR":
                self._write(f"WORKDIR {_quoted(args[0])}")
            case "USER":
                self._user = _word(args[0])
                self._write(f"USER {self._user}")

    def finish(self, start: str | None, ready: str | None) -> None:
        self._step = "finalize"
        for name, command in ((START, start), (READY, ready)):
            if command:
                self._set(name, command, expand=False)

    def _set(self, name: str, value: str, expand: bool) -> None:
        if not expand:  # No line of a Dockerfile can hold any text, but an argument can.
            self.args[argument := f"HUTCH_VALUE_{len(self.args)}"] = value
            self._write(f"ARG {argument}")
            value = f"${argument}"
        self._write(f"ENV {_word(name)}={_quoted(value)}")

    def _write(self, *lines: str) -> None:
        if any(re.search(r"[\r\n]", line) for line in lines):
            raise InvalidError(f"step {self._step}: must not have a line break there")
        self._lines += lines
        self.steps += [self._step] * len(lines)


def _word(text: str) -> str:
    if not re.fullmatch(r"[\w.:-]+", text):
        raise InvalidError(f"{text!r:.80} is not the name of a user or a variable, or a mode")
    return text


def _quoted(text: str) -> str:
    """Variables in it are expanded."""
    return '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'


def _literal(text: str) -> str:
    return re.sub(r"""["'\\$]""", r"\\\g<0>", text)
