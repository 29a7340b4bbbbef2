"""The kinds of value that requests and settings are made of, each with its limits."""

import difflib
import re
import signal
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from .references import image_name
from .units import format_duration, format_size, parse_duration, parse_size

MAX_BODY = 1 << 20
MAX_DISK = 1 << 40
MAX_OFFSET = (1 << 63) - 1
MAX_TAGS = 64
YEAR = 365 * 86400


def between(low: float, high: float, show: Callable[[float], str]) -> AfterValidator:
    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"must be between {show(low)} and {show(high)}")
        return value

    return AfterValidator(check)


def matching(pattern: str, rule: str) -> AfterValidator:
    compiled = re.compile(pattern)

    def check(value: str) -> str:
        if not compiled.fullmatch(value):
            raise ValueError(rule)
        return value

    return AfterValidator(check)


def system_text(shortest: int, longest: int) -> AfterValidator:
    """Text for a system call. Bytes that are not UTF-8 travel as Python's surrogate escapes."""

    def check(value: str) -> str:
        if "\0" in value:
            raise ValueError("must not contain a NUL character")
        if not shortest <= len(value.encode(errors="surrogateescape")) <= longest:
            raise ValueError(f"must be {shortest} to {longest} bytes long")
        return value

    return AfterValidator(check)


def signal_name(value: object) -> str:
    name = str(value).upper().removeprefix("SIG")
    for known in signal.Signals:
        if name in (known.name.removeprefix("SIG"), str(known.value)):
            return known.name
    raise ValueError(f"{value!r:.50} is not a signal")


Size = Annotated[int, BeforeValidator(parse_size, json_schema_input_type=int | str)]
Duration = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=float | str)]
Lifetime = Annotated[Duration, between(0.001, YEAR, format_duration)]
Lease = Annotated[Duration, between(1, 3600, format_duration)]
RuntimeName = Literal["gvisor", "firecracker", "qemu"]
Cpus = Annotated[float, Field(ge=0.1, le=1024)]
Memory = Annotated[Size, between(128 << 20, 4 << 40, format_size)]
Disk = Annotated[Size, between(16 << 20, MAX_DISK, format_size)]
ProcessLimit = Annotated[int, Field(ge=32, le=32768)]
PoolSize = Annotated[int, Field(ge=0, le=1000)]
Name = Annotated[
    str,
    matching(
        r"(?![0-9a-f]{16}$)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}",
        "must be up to 63 letters, digits, '_', '.' and '-', start with a letter or digit, and not look like an id",
    ),
]
ClientId = Annotated[str, matching(r"[A-Za-z0-9_-]{1,64}", "must be 1 to 64 letters, digits, '_' and '-'")]
TagKey = Annotated[str, matching(r"[\w./:-]{1,63}", "must be 1 to 63 letters, digits, '_', '.', '/', ':' and '-'")]
TagValue = Annotated[
    str, matching(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{0,255}", "must be up to 255 printable characters")
]
Argument = Annotated[str, system_text(0, (128 << 10) - 1)]
Variable = Annotated[str, system_text(1, 255), matching(r"[^=]+", "must not contain '='")]
Environment = Annotated[dict[Variable, Argument], Field(max_length=1024)]
GuestPath = Annotated[str, system_text(1, 4095)]
User = Annotated[str, matching(r"[\w.$-]{1,64}(:[\w.$-]{1,64})?", "must be USER or USER:GROUP")]
Mode = Annotated[int, Field(ge=0, le=0o7777)]
Tags = Annotated[dict[TagKey, TagValue], Field(max_length=MAX_TAGS)]
ImageName = Annotated[str, AfterValidator(image_name)]
Language = Annotated[str, AfterValidator(str.lower), matching(r"[a-z0-9+#._-]{1,32}", "must be a language's name")]
Reference = Annotated[str, Field(min_length=1, max_length=255)]
Extent = Annotated[int, Field(ge=1, le=10_000)]


class UnknownField(ValueError):
    def __init__(self, key: str, known: Collection[str]) -> None:
        nearest = difflib.get_close_matches(key[:50], known, 1, 0.7)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"known are {', '.join(known)}"
        super().__init__(f"unknown field {key!r:.50}; {hint}")
        self.key = key


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, given: object) -> object:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                raise UnknownField(key, cls.model_fields)
        return given


def telling(errors: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The first few. Of the branches of a union, the one whose type fits has the useful complaint."""
    errors = list(errors)
    fitting = [e for e in errors if not (e["type"].endswith("_type") and any("[" in str(p) for p in e["loc"]))]
    return (fitting or errors)[:5]


def explain(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's errors as one sentence that names the fields."""
    sentences = []
    for error in telling(errors):
        place = error["loc"][1:] if error["loc"][:1] in (("body",), ("path",)) else error["loc"]
        field = ".".join(str(part)[:50] for part in place if "[" not in str(part)).replace("./", " /")
        message = error["msg"].removeprefix("Value error, ")
        sentences.append(f"{field}: {message}" if field else message)
    return "; ".join(dict.fromkeys(sentences))
