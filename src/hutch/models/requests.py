"""What the API accepts."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from .access import Mounts, NetworkRules, SecretNames, Volumes
from .code import DEFAULT_CONTEXT
from .fields import (
    MAX_DISK,
    MAX_OFFSET,
    YEAR,
    Argument,
    ClientId,
    Cpus,
    Disk,
    Duration,
    Environment,
    Extent,
    GuestPath,
    ImageName,
    Language,
    Lease,
    Lifetime,
    Memory,
    Mode,
    Name,
    PoolSize,
    ProcessLimit,
    Reference,
    Request,
    RuntimeName,
    Size,
    Tags,
    User,
    between,
    matching,
    signal_name,
    system_text,
)
from .units import format_duration, format_size


class NewSandbox(Request):
    """A limit or a rule that is left out comes from the snapshot or the source of a fork, or else from `hutch.toml`."""

    tags: Tags = {}
    env: Environment = {}
    cpus: Cpus | None = None
    memory: Memory | None = None
    disk: Disk | None = None
    processes: ProcessLimit | None = None
    ttl: Lifetime | None = None
    on_expiry: Literal["destroy", "pause"] | None = None
    idle_pause: Annotated[Duration, between(1, YEAR, format_duration)] | None = None
    lease: Lease | None = None
    network: NetworkRules | None = None
    secrets: SecretNames | None = None


class CreateSandbox(NewSandbox):
    """From `snapshot` or `image`, by default `base`. With `reuse`, a live sandbox of that name is returned."""

    image: ImageName | None = None
    snapshot: Reference | None = None
    runtime: RuntimeName | None = None
    volumes: Volumes = {}
    mounts: Mounts = {}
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


class ChangeSandbox(Request):
    """What is left out stays as it is."""

    network: NetworkRules | None = None
    secrets: SecretNames | None = None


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
    """With `all`, every cached build step goes, however recently it was used.

    `tasks_older_than` cuts short the retention of tasks that ended at least so long ago.
    """

    dry_run: bool = False
    all: bool = False
    tasks_older_than: Annotated[Duration, between(0, YEAR, format_duration)] | None = None


class Credentials(Request):
    username: Annotated[str, matching(r"[^:\x00-\x1f\ud800-\udfff]{1,1024}", "must be printable, with no ':'")]
    password: Annotated[str, system_text(1, 16384)]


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
    network: NetworkRules | None = None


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
    signal: Annotated[str, BeforeValidator(signal_name, json_schema_input_type=int | str)] = "SIGKILL"


class RunCode(Request):
    """Repeating an `id` attaches to the first run with that id: at its start, or at the `offset` of an event.

    Unless `create` is false, a context is made by its first use, with that use's `language` and `cwd`.
    """

    id: ClientId | None = None
    offset: Annotated[int, Field(ge=0, le=MAX_OFFSET)] | None = None
    code: str
    context: ClientId = DEFAULT_CONTEXT
    create: bool = True
    language: Language | None = None
    cwd: GuestPath | None = None
    env: Environment = {}
    timeout: Lifetime | None = None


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
    size: Annotated[Size, between(0, MAX_DISK, format_size)]


FileChange = Annotated[
    MakeDirectory | RenameOrCopy | Remove | MakeSymlink | ChangeMode | ChangeOwner | Truncate,
    Field(discriminator="action"),
]
