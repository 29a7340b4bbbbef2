"""Prints what the daemon reports. Some of it is a guest's own text, which must not drive the user's terminal."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import UTC, datetime

from ..models.errors import HutchError
from ..models.records import to_json
from ..models.units import format_duration, format_size
lazy from ..models.rules import describe_network

OWN_ERROR = 125
_SIZES = {"memory", "disk", "size", "memory_available", "disk_available", "snapshots_size", "snapshots_quota"}
_SIZES |= {"memory_total", "disk_total"}
_DURATIONS = {"ttl", "lease", "idle_pause"}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def warn(message: str) -> None:
    print(f"hutch: {printable(message)}", file=sys.stderr, flush=True)


def for_each_named(names: list[str], act: Callable[[str], object]) -> int:
    """Prints those that it succeeded for, and returns the exit code."""
    code = 0
    for name in names:
        try:
            act(name)
            print(printable(name))
        except HutchError as error:
            warn(str(error))
            code = OWN_ERROR
    return code


def print_json(value: object) -> None:
    print(to_json(value).decode())


def print_table(rows: Iterable[Sequence[object]]) -> None:
    cells = [[" ".join(printable("-" if cell is None else str(cell)).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())


def print_record(record: object, *leaving_out: str) -> None:
    def readable(name: str, value: object) -> object:
        if isinstance(value, datetime):
            return f"{value.astimezone():%F %T} ({relative(value)})"
        if isinstance(value, int) and name in _SIZES:
            return format_size(value)
        if isinstance(value, float) and name in _DURATIONS:
            return format_duration(value)
        if name == "network" and isinstance(value, dict):
            return describe_network(value)
        if name == "mounts" and isinstance(value, dict):
            return tag_list({path: each["url"] + ":ro" * each["read_only"] for path, each in value.items()})
        if isinstance(value, list):
            return ",".join(value)
        return tag_list(value) if isinstance(value, dict) else value

    fields = {name: readable(name, value) for name, value in vars(record).items() if name not in leaving_out}
    print_table([name.replace("_", " "), value] for name, value in fields.items() if value not in (None, ""))


def relative(moment: datetime | None) -> str | None:
    if moment is None:
        return None
    seconds = round((moment - datetime.now(UTC)).total_seconds())
    return f"in {format_duration(seconds)}" if seconds > 0 else f"{format_duration(-seconds)} ago"


def tag_list(tags: Mapping[str, str]) -> str:
    return ",".join(f"{key}={value}" for key, value in tags.items())
