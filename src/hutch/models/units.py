"""Sizes and durations as people write them."""

import math
import re

from .errors import InvalidError

_NUMBER = r"(\d{1,20}(?:\.\d{1,20})?|\.\d{1,20})"
_SIZE_UNITS = "kmgt"
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def parse_size(value: object) -> int:
    """Bytes, or text such as `512M`, `8g` or `8GiB`. Every unit is a power of 1024, as in Docker."""
    if type(value) is int and value >= 0:
        return value
    if type(value) is float and value >= 0 and value.is_integer():
        return int(value)
    match = isinstance(value, str) and re.fullmatch(rf"{_NUMBER} ?(?:([{_SIZE_UNITS}])i?)?b?", value.strip().lower())
    if not match:
        raise InvalidError(f"{value!r:.50} is not a size; write bytes, or text such as 512M or 8G")
    return int(float(match[1]) * 1024 ** (_SIZE_UNITS.index(match[2]) + 1 if match[2] else 0))


def parse_duration(value: object) -> float:
    """Seconds, or text such as `90s` or `1h30m`."""
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e18:
        return float(value)
    if isinstance(value, str) and len(text := value.strip().lower()) < 50:
        if re.fullmatch(_NUMBER, text):
            return float(text)
        part = rf"{_NUMBER} ?({'|'.join(_SECONDS)}) ?"
        if re.fullmatch(f"(?:{part})+", text):
            return math.fsum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
    raise InvalidError(f"{value!r:.50} is not a duration; write seconds, or text such as 90s or 1h30m")


def format_size(size: float) -> str:
    power = min(max(int(size), 1).bit_length() - 1, 40) // 10
    return f"{round(size / 1024**power, 1):g}" + ("B" + _SIZE_UNITS.upper())[power]


def format_duration(seconds: float) -> str:
    """The two largest units."""
    if seconds < 60:
        return f"{round(seconds, 3):g}s"
    parts: list[str] = []
    rest = round(seconds)
    for unit in "dhms":
        count, rest = divmod(rest, int(_SECONDS[unit]))
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])
