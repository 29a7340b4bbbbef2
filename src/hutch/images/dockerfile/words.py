"""Quotes and variables in an instruction's arguments, by Docker's rules."""

import copy
import re
from collections.abc import Mapping

from ...models.errors import BuildError

_NAME = re.compile(r"[A-Za-z_]\w*|\d+", re.ASCII)
_MODIFIER = re.compile(r"(:?)([-+?])")
_MOST_EXPANDED, _DEEPEST = 8 << 20, 20


class Words:
    """Those that are made `with_variables` from one share its limit on how much they may expand to."""

    def __init__(self, escape: str) -> None:
        self._escape, self._room = escape, [_MOST_EXPANDED]
        self._variables: Mapping[str, str] = {}
        self._text, self._at = "", 0

    def with_variables(self, variables: Mapping[str, str]) -> Words:
        words = copy.copy(self)
        words._variables = variables
        return words

    def split(self, text: str) -> list[str]:
        """Each word as it is written, with its quotes. Splitting comes first, so a variable stays in its word."""
        escape = re.escape(self._escape)
        return re.findall(rf"""(?:{escape}.|'[^']*+'?|"(?:{escape}.|[^"])*+"?|\$\{{[^}}]*+\}}?|\S)++""", text)

    def expand(self, text: str, quotes: bool = True) -> str:
        """Without `quotes`, as in a heredoc, quotation marks are ordinary characters."""
        self._text, self._at = text, 0
        return self._until(None, quotes, 0)

    def _until(self, end: str | None, quotes: bool, depth: int) -> str:
        if depth > _DEEPEST:
            raise BuildError("its variables are nested too deeply.")
        pieces = []
        while (character := self._take()) != (end or ""):
            if not character:
                raise BuildError(f"a closing {end} is missing.")
            if character == "$":
                character = self._variable(depth)
            elif character == self._escape:
                following = self._text[self._at : self._at + 1]
                if following and (quotes or following in ("$", self._escape, end)):
                    character = self._take()
            elif quotes and character == '"':
                character = self._until('"', False, depth + 1)
            elif quotes and character == "'":
                if (close := self._text.find("'", self._at)) < 0:
                    raise BuildError("a closing ' is missing.")
                character, self._at = self._text[self._at : close], close + 1
            pieces.append(character)
            self._room[0] -= len(character)
            if self._room[0] < 0:
                raise BuildError("the Dockerfile is too long once its variables are expanded.")
        return "".join(pieces)

    def _variable(self, depth: int) -> str:
        braced = self._text.startswith("{", self._at)
        if not (name := _NAME.match(self._text, self._at + braced)):
            if braced:
                raise BuildError("${ is not followed by a variable's name.")
            return "$"
        self._at, value = name.end(), self._variables.get(name[0])
        if not braced:
            return value or ""
        if not (modifier := _MODIFIER.match(self._text, self._at)):
            if self._take() != "}":
                raise BuildError(f"${{{name[0]} must go on with }}, :-, :+ or :?.")
            return value or ""
        self._at = modifier.end()
        word, unset = self._until("}", True, depth + 1), value is None or bool(modifier[1] and not value)
        if modifier[2] == "+":
            return "" if unset else word
        if unset and modifier[2] == "?":
            raise BuildError(f"{name[0]}: {word or 'is not set'}")
        return word if unset else value or ""

    def _take(self) -> str:
        self._at += 1
        return self._text[self._at - 1 : self._at]
