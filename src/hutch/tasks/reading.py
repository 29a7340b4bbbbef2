"""Reads a manifest, and says on which line it is wrong."""

import contextlib
from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from ..models.errors import InvalidError
from ..models.fields import UnknownField, explain, telling
from ..models.manifest import Manifest
from . import documents

Place = Sequence[str | int]


class Mistake(InvalidError):
    """One that only the daemon's state can show."""

    def __init__(self, place: str, message: object) -> None:
        super().__init__(f"{place}: {message}")
        self.place = place.split(".")


def read_manifest(text: bytes) -> Manifest:
    if not isinstance(given := documents.parse(text), dict):
        raise InvalidError(
            "line 1: a manifest is a mapping that has at least `agent`. curl sends one with --data-binary"
        )
    given.pop("$schema", None)  # For editors.
    try:
        return Manifest.model_validate(given, strict=False)
    except ValidationError as error:
        found = []
        for each in telling(error.errors()):
            cause = each.get("ctx", {}).get("error")
            place = [*each["loc"], *([cause.key] if isinstance(cause, UnknownField) else [])]
            found.append(f"{line_of(text, place)}{explain([each])}")
        raise InvalidError("\n".join(dict.fromkeys(found))) from None


def line_of(text: bytes, place: Place) -> str:
    """As the start of a message. It is that of the nearest part of `place` that is there."""
    if text.startswith(b"{") and b"\n" not in text:  # A program wrote it.
        return ""
    with contextlib.suppress(InvalidError):  # Not all JSON is YAML.
        node = documents.outline(text)
        for part in place:
            children: dict[Any, documents.Node] = (
                dict(enumerate(node.value)) if isinstance(node.value, list) else {}
            ) | (node.value if isinstance(node.value, dict) else {})
            node = children.get(part, node)
        return f"line {node.line}: "
    return ""


def json_schema() -> dict[str, Any]:
    """For editors, which read a file's values by YAML's rules rather than by their fields."""

    def loosen(schema: Any) -> Any:
        if isinstance(schema, list):
            return [loosen(each) for each in schema]
        if not isinstance(schema, dict):
            return schema
        schema = {key: value if key == "default" else loosen(value) for key, value in schema.items()}
        if schema.get("type") == "string" and "enum" not in schema:
            schema["type"] = ["string", "number", "boolean"]
        if "properties" in schema:
            schema["type"] = ["object", "null"]
        return schema

    schema: dict[str, Any] = loosen(Manifest.model_json_schema())
    rules = schema["$defs"]["NetworkRules"]
    schema["$defs"]["NetworkRules"] = {"anyOf": [{"enum": ["public", "none"]}, rules]}
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema, "type": "object"}
