"""What the API accepts, with every limit on it."""

import difflib
import re
import signal
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from .references import image_name
from .units import format_duration, format_size, parse_duration, parse_size

MAX_BODY = 1 << 20
MAX_DISK = 1 << 40
MAX_OFFSET = (1 << 63) - 1
MAX_TAGS = 64
_YEAR = 365 * 86400


def _between(low: float, high: float, show: Callable[[float], str]) -> AfterValidator:
    def check(value: float) -> float:
        if not low <= value <= high:
            raise ValueError(f"must be between {show(low)} and {show(high)}")
        return value

    return AfterValidator(check)


def _matching(pattern: str, rule: str) -> AfterValidator:
    compiled = re.compile(pattern)

    def check(value: str) -> str:
        if not compiled.fullmatch(value):
            raise ValueError(rule)
        return value

    return AfterValidator(check)


def _system_text(shortest: int, longest: int) -> AfterValidator:
    """Text for a system call. Bytes that are not UTF-8 travel as Python's surrogate escapes."""

    def check(value: str) -> str:
        if "\0" in value:
            raise ValueError("must not contain a NUL character")
        if not shortest <= len(value.encode(errors="surrogateescape")) <= longest:
            raise ValueError(f"must be {shortest} to {longest} bytes long")
        return value

    return AfterValidator(check)


def _signal_name(value: object) -> str:
    name = str(value).upper().removeprefix("SIG")
    for known in signal.Signals:
        if name in (known.name.removeprefix("SIG"), str(known.value)):
            return known.name
    raise ValueError(f"{value!r:.50} is not a signal")


Size = Annotated[int, BeforeValidator(parse_size, json_schema_input_type=int | str)]
Duration = Annotated[float, BeforeValidator(parse_duration, json_schema_input_type=float | str)]
Lifetime = Annotated[Duration, _between(0.001, _YEAR, format_duration)]
Lease = Annotated[Duration, _between(1, 3600, format_duration)]
Cpus = Annotated[float, Field(ge=0.1, le=1024)]
Memory = Annotated[Size, _between(128 << 20, 4 << 40, format_size)]
Disk = Annotated[Size, _between(16 << 20, MAX_DISK, format_size)]
ProcessLimit = Annotated[int, Field(ge=32, le=32768)]
PoolSize = Annotated[int, Field(ge=0, le=1000)]
Name = Annotated[
    str,
    _matching(
        r"(?![0-9a-f]{16}$)[A-Za-z0-9][A-Za-z0-9_.-]{0,62}",
        "must be up to 63 letters, digits, '_', '.' and '-', start with a letter or digit, and not look like an id",
    ),
]
ClientId = Annotated[str, _matching(r"[A-Za-z0-9_-]{1,64}", "must be 1 to 64 letters, digits, '_' and '-'")]
TagKey = Annotated[str, _matching(r"[\w./:-]{1,63}", "must be 1 to 63 letters, digits, '_', '.', '/', ':' and '-'")]
TagValue = Annotated[
    str, _matching(r"[^\x00-\x1f\x7f-\x9f\ud800-\udfff]{0,255}", "must be up to 255 printable characters")
]
Argument = Annotated[str, _system_text(0, (128 << 10) - 1)]
Variable = Annotated[str, _system_text(1, 255), _matching(r"[^=]+", "must not contain '='")]
Environment = Annotated[dict[Variable, Argument], Field(max_length=1024)]
GuestPath = Annotated[str, _system_text(1, 4095)]
User = Annotated[str, _matching(r"[\w.$-]{1,64}(:[\w.$-]{1,64})?", "must be USER or USER:GROUP")]
Mode = Annotated[int, Field(ge=0, le=0o7777)]
Tags = Annotated[dict[TagKey, TagValue], Field(max_length=MAX_TAGS)]
ImageName = Annotated[str, AfterValidator(image_name)]
Reference = Annotated[str, Field(min_length=1, max_length=255)]
Extent = Annotated[int, Field(ge=1, le=10_000)]


class Request(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _name_unknown_fields(cls, given: object) -> object:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.model_fields:
                nearest = difflib.get_close_matches(key[:50], cls.model_fields, 1, 0.7)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"known are {', '.join(cls.model_fields)}"
                raise ValueError(f"unknown field {key!r:.50}; {hint}")
        return given


class NewSandbox(Request):
    """A limit that is left out comes from the snapshot or the source of a fork, or else from `hutch.toml`."""

    tags: Tags = {}
    env: Environment = {}
    cpus: Cpus | None = None
    memory: Memory | None = None
    disk: Disk | None = None
    processes: ProcessLimit | None = None
    ttl: Lifetime | None = None
    on_expiry: Literal["destroy", "pause"] | None = None
    idle_pause: Annotated[Duration, _between(1, _YEAR, format_duration)] | None = None
    lease: Lease | None = None


class CreateSandbox(NewSandbox):
    """From `snapshot` or `image`, by default `base`. With `reuse`, a live sandbox of that name is returned."""

    image: ImageName | None = None
    snapshot: Reference | None = None
    runtime: Name | None = None
    network: Literal["none"] = "none"
    name: Name | None = None
    reuse: bool = False

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.image and self.snapshot:
            raise ValueError("give an image or a snapshot, not both")
        return self


class Fork(NewSandbox):
    """`tags` and `env` add to the source's."""

    count: Annotated[int, Field(ge=1, le=1000)] = 1


class TakeSnapshot(Request):
    """With `replace`, a snapshot that has the name gives it up."""

    name: Name | None = None
    replace: bool = False
    tags: Tags = {}
    ttl: Lifetime | None = None
    files_only: bool = False

    @model_validator(mode="after")
    def _something_to_replace(self) -> Self:
        if self.replace and not self.name:
            raise ValueError("replace needs a name")
        return self


class Restore(Request):
    """With `discard`, the state that is left is not saved first."""

    snapshot: Reference
    discard: bool = False


class Resume(Request):
    """`ttl` counts from now. Without it, one that has run out starts again."""

    ttl: Lifetime | None = None


class ShutDown(Request):
    keep_running: bool = False


class CollectGarbage(Request):
    """With `all`, every cached build step goes, however recently it was used."""

    dry_run: bool = False
    all: bool = False


class Credentials(Request):
    username: Annotated[str, _matching(r"[^:\x00-\x1f\ud800-\udfff]{1,1024}", "must be printable, with no ':'")]
    password: Annotated[str, _system_text(1, 16384)]


Logins = Annotated[dict[Reference, Credentials], Field(max_length=64)]


class PullImage(Request):
    """`credentials` are by registry, such as `docker.io`. They are used for this request and not kept."""

    reference: ImageName
    name: ImageName | None = None
    credentials: Logins = {}


class SaveImage(Request):
    snapshot: Reference
    name: ImageName


class BuildImage(Request):
    """`context` is the id of an upload. With `pull`, each FROM is pulled even if it is here."""

    name: ImageName
    dockerfile: Annotated[str, Field(max_length=512 << 10)]
    context: ClientId | None = None
    args: Environment = {}
    target: Reference | None = None
    cache: bool = True
    pull: bool = False
    credentials: Logins = {}
    memory: Memory | None = None
    disk: Disk | None = None


class ImportImage(Request):
    """`archive` is the id of an upload. Without `name`, the image gets the one in the archive."""

    archive: ClientId
    name: ImageName | None = None


class Extend(Request):
    """`ttl` counts from now; null removes the limit."""

    ttl: Lifetime | None


class RenewLease(Request):
    lease: Lease


class TerminalSize(Request):
    rows: Extent = 24
    columns: Extent = 80


class StartProcess(Request):
    """A string runs in a shell, a list runs as it is, and null runs the user's login shell.

    Repeating an `id` attaches to the first process with that id. A `viewer` holds a terminal: if it goes without
    detaching, the terminal is hung up.
    """

    id: ClientId | None = None
    command: Argument | Annotated[list[Argument], Field(min_length=1, max_length=16384)] | None
    cwd: GuestPath | None = None
    env: Environment = {}
    user: User | None = None
    stdin: bool = False
    pty: TerminalSize | None = None
    timeout: Lifetime | None = None
    viewer: ClientId | None = None


class SendSignal(Request):
    """A signal with the `id` of one that was sent is not sent again."""

    id: ClientId | None = None
    signal: Annotated[str, BeforeValidator(_signal_name, json_schema_input_type=int | str)] = "SIGKILL"


class SetPool(Request):
    size: PoolSize


class OpenWatch(Request):
    path: GuestPath
    recursive: bool = False


class _FileChange(Request):
    id: ClientId | None = None
    path: GuestPath


class MakeDirectory(_FileChange):
    action: Literal["mkdir"]
    mode: Mode = 0o755
    user: User | None = None


class RenameOrCopy(_FileChange):
    action: Literal["rename", "copy"]
    destination: GuestPath


class Remove(_FileChange):
    action: Literal["remove"]
    recursive: bool = False


class MakeSymlink(_FileChange):
    action: Literal["symlink"]
    target: GuestPath


class ChangeMode(_FileChange):
    action: Literal["chmod"]
    mode: Mode


class ChangeOwner(_FileChange):
    action: Literal["chown"]
    user: User
    recursive: bool = False


class Truncate(_FileChange):
    action: Literal["truncate"]
    size: Annotated[Size, _between(0, MAX_DISK, format_size)]


FileChange = Annotated[
    MakeDirectory | RenameOrCopy | Remove | MakeSymlink | ChangeMode | ChangeOwner | Truncate,
    Field(discriminator="action"),
]


def explain(errors: Iterable[Mapping[str, Any]]) -> str:
    """Pydantic's errors as one sentence that names the fields."""
    errors = list(errors)
    # Of the branches of a union, the one whose type fits has the useful complaint.
    telling = [e for e in errors if not (e["type"].endswith("_type") and any("[" in str(p) for p in e["loc"]))]
    sentences = []
    for error in (telling or errors)[:5]:
        field = ".".join(str(part)[:50] for part in error["loc"] if part != "body" and "[" not in str(part))
        message = error["msg"].removeprefix("Value error, ")
        sentences.append(f"{field}: {message}" if field else message)
    return "; ".join(dict.fromkeys(sentences))
