"""YAML and JSON as people write them: each value is the text that it looks like, until a field says what it is."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from ..models.errors import InvalidError

MAX_DEPTH, MAX_VALUES = 16, 20_000
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")} | {None, "!"}


@dataclass
class Node:
    """A mapping's entry has the line of its key. `size` counts values and text with every alias written out."""

    value: str | list[Node] | dict[str, Node] | None
    line: int
    size: float = 1
    text: str = ""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):  # In a command, `null` is a word like any other.
            return [node.text if node.value is None else node.plain() for node in self.value]
        return self.value


def parse(text: bytes) -> Any:
    try:
        return json.loads(text, parse_float=_decimal, parse_int=str, parse_constant=str, object_pairs_hook=_distinct)
    except ValueError, RecursionError:
        return outline(text).plain()


def outline(text: bytes) -> Node:
    try:
        return _Reader(yaml.parse(text, yaml.CBaseLoader)).document()
    except yaml.reader.ReaderError as error:
        raise _refusal(text[: error.position].count(b"\n") + 1, f"{error.reason}; save the file as UTF-8") from None
    except UnicodeDecodeError:
        raise InvalidError("It has a YAML tag that is not text; quote a value that starts with '!'") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        written = b"".join(text.splitlines()[line : line + 1])
        hint = "; quote a value that has ': ' in it" if "mapping values" in str(error.problem) else ""
        hint = "; indent with spaces, not tabs" if written.lstrip(b" ").startswith(b"\t") else hint
        if re.search("alias|anchor|flow sequence", str(error.context)) or re.search(rb": +\[.*\] *[^ #]", written):
            hint = "; quote a value that starts with '*', '&' or '['"
        began = f" ({error.context} on line {error.context_mark.line + 1})" if error.context_mark else ""
        raise _refusal(line + 1, f"{error.problem}{began}{hint}") from None


def _decimal(number: str) -> str:
    return f"{float(number):f}" if "e" in number.lower() else number


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError  # Read as YAML, it is refused with a line.
    return found


def _refusal(line: int, why: str) -> InvalidError:
    return InvalidError(f"line {line}: {why}")


class _Reader:
    """From events, as the library's own composer has no limits and lets a key be repeated."""

    def __init__(self, events: Iterator[yaml.Event]) -> None:
        self._events = events
        self._anchors: dict[str | None, Node] = {}

    def document(self) -> Node:
        found = [self._node(next(self._events), 0) for e in self._events if isinstance(e, yaml.DocumentStartEvent)]
        found = [node for node in found if node.value is not None]
        if len(found) > 1:
            raise _refusal(found[1].line, "a second document starts here; a file holds one task")
        return found[0] if found else Node(None, 1)

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise _refusal(line, f"*{event.anchor:.50} names no anchor; quote a value that starts with '*'")
            return self._anchors[event.anchor]
        if event.tag not in _TAGS:
            raise _refusal(line, f"{event.tag:.50} is a YAML tag; quote a value that starts with '!'")
        if depth > MAX_DEPTH:
            raise _refusal(line, f"it is nested more than {MAX_DEPTH} deep")
        if isinstance(event, yaml.ScalarEvent):
            null = event.implicit[0] and event.value in _NULLS
            node = Node(None if null else event.value, line, 1 + len(event.value) / 200, event.value)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node(None, line)
            node.value = list(self._children(node, depth))
        else:
            node = Node(None, line)
            node.value = _mapping(self._children(node, depth))
        self._anchors[event.anchor] = node
        return node

    def _children(self, parent: Node, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            # An alias counts as a level too, so that a chain of them cannot nest without end.
            child = self._node(event, depth + 1)
            parent.size += child.size * (1.5 if isinstance(event, yaml.AliasEvent) else 1)
            if parent.size > MAX_VALUES:
                raise _refusal(parent.line, f"this has more than {MAX_VALUES} values")
            yield child


def _mapping(children: Iterator[Node]) -> dict[str, Node]:
    own: dict[str, Node] = {}
    merged: dict[str, Node] = {}
    for key, node in zip(children, children, strict=True):
        if isinstance(key.value, list | dict):
            raise _refusal(key.line, "a key must be text; quote a value that starts with '{' or '['")
        if key.text == "<<":
            for source in node.value if isinstance(node.value, list) else [node]:
                if not isinstance(source.value, dict):
                    raise _refusal(key.line, "<< merges only mappings")
                merged = source.value | merged
        elif key.text in own:
            raise _refusal(key.line, f"{key.text!r:.50} is already given on line {own[key.text].line}")
        else:
            own[key.text] = Node(node.value, key.line)
    return merged | own
