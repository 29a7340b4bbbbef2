"""A task's manifest."""

import posixpath
import re
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .access import Mounts, NetworkRules, SecretName, SecretNames, Volumes, web_url
from .fields import (
    YEAR,
    Argument,
    ClientId,
    Cpus,
    Disk,
    Duration,
    Environment,
    GuestPath,
    ImageName,
    Lifetime,
    Memory,
    Name,
    ProcessLimit,
    Reference,
    Request,
    RuntimeName,
    Tags,
    TagValue,
    between,
    matching,
    system_text,
)
from .tasks import REMOTE
from .units import format_duration

MAX_ATTEMPTS = 100
_REMOTE = re.compile(REMOTE)


def _repository(text: str) -> str:
    if not _REMOTE.match(text := text.strip()):
        return text
    if not text.lower().startswith(("http://", "https://")):
        raise ValueError("must be an https:// or http:// URL, or a local path. For a private repository, give `secret`")
    if "@" in urlsplit(text).netloc:
        raise ValueError("must not have a user or a password in it. Store the token with `hutch secret set`")
    return web_url(text)


def _branch(text: str) -> str:
    """As git-check-ref-format(1) has it."""
    if re.search(r"[\x00-\x20\x7f~^:?*\[\\]|\.\.|@\{|//|^[-/]|[/.]$|(^|/)\.|\.lock(/|$)|^@$", text):
        raise ValueError(f"{text!r:.80} cannot be the name of a branch")
    return text


def _pattern(text: str) -> str:
    parts = [part for part in text.split("/") if part not in ("", ".")]
    if ".." in parts or not parts:
        raise ValueError(f"{text!r:.80} must name files below the workspace, or be an absolute path with no '..'")
    if any("**" in part and part != "**" for part in parts):
        raise ValueError(f"in {text!r:.80}, ** must stand alone between slashes, as in reports/**/*.xml")
    if re.search(r"\[[^\]/]*(/|$)|\{[^{}]*,[^{}]*\}|^!", text):
        raise ValueError(f"{text!r:.80} is not a pattern; those have *, ?, [a-z] and **, but no {{a,b}} or !")
    return "/" * text.startswith("/") + "/".join(parts)


def _placed(path: str) -> str:
    if (path := posixpath.normpath(path)).strip("/") in ("", ".") or path.split("/")[0] == "..":
        raise ValueError("must be a path below the workspace, or an absolute one")
    return path


def _hook(text: str) -> str:
    """Unlike other URLs it may have a query, where receivers often want a token."""
    web_url((text := text.strip()).partition("?")[0])
    if not re.fullmatch(r"[!-~]{1,2000}", text):
        raise ValueError("must be up to 2000 printable ASCII characters, with no space")
    return text


def _words(command: list[str]) -> list[str]:
    if " " in command[0] and not command[0].startswith(("/", "./")):
        raise ValueError(
            f"{command[0]!r:.50} is taken for a program's name, as this is a list of words."
            " Give one line of shell, with && between commands, or use sh -c"
        )
    return command


def _one_or_more(given: object) -> object:
    return [given] if isinstance(given, str) else given


def _without_nulls(given: object) -> object:
    return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


def _command_alone(given: object) -> object:
    return {"command": given} if isinstance(given, str | list) else given


TaskId = Annotated[
    str,
    matching(
        r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}",
        "must be up to 128 letters, digits, '_', '.' and '-', and start with a letter or digit",
    ),
]
Command = (
    Annotated[str, system_text(1, (128 << 10) - 1)]
    | Annotated[list[Argument], Field(min_length=1, max_length=999), AfterValidator(_words)]
)
Branch = Annotated[str, system_text(1, 255), AfterValidator(_branch)]
Dollars = Annotated[float, Field(ge=0, le=1e6)]
_PlacedPath = Annotated[GuestPath, AfterValidator(_placed)]


class Section(Request):
    """A field that is null has been left out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        if isinstance(given, cls):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"must be a mapping, with keys such as {next(iter(cls.model_fields))}")
        kept = {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}
        # These are the API's own types, in which only a bandwidth can be null.
        if isinstance(network := kept.get("network"), dict):
            kept["network"] = {key: each for key, each in network.items() if each is not None or key == "bandwidth"}
        if isinstance(mounts := kept.get("mounts"), dict):
            kept["mounts"] = {path: _without_nulls(bucket) for path, bucket in mounts.items()}
        return kept


class Metadata(Section):
    """The same `id` with the same manifest is the same task."""

    id: TaskId | None = None
    name: TagValue | None = None
    labels: Tags = {}


class Repository(Section):
    """A client uploads a `url` that is a local path, and names that in `upload`.

    `secret` names the token for the git host, which goes with `username`. `network` is what git may reach.
    """

    url: Annotated[GuestPath, AfterValidator(_repository)] | None = None
    upload: ClientId | None = None
    branch: Branch | None = None
    commit: Annotated[str, AfterValidator(str.lower), matching(r"[0-9a-f]{4,64}", "must be a commit's hash")] | None = (
        None
    )
    from_task: TaskId | None = None
    secret: SecretName | None = None
    username: Annotated[str, matching(r"[!-9;-~]{1,255}", "must be printable, with no ':'")] = "x-access-token"
    push_branch: Branch | None = None
    network: NetworkRules | None = None

    @property
    def remote(self) -> bool:
        return bool(self.url and _REMOTE.match(self.url))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.url and not self.from_task:
            raise ValueError("give a url, or from_task")
        if self.from_task and (self.branch or self.commit or (self.url and not self.remote)):
            raise ValueError("from_task is the place to start from, so it takes no branch, commit or local path")
        for name in ("push_branch", "secret", "network"):
            if getattr(self, name) and not self.remote:
                raise ValueError(f"{name} needs the url of a git server")
        if self.from_task and self.url and not self.push_branch:
            raise ValueError("with from_task, a url is only for push_branch")
        if "username" in self.model_fields_set and not self.secret:
            raise ValueError("username goes with a secret")
        if self.upload and (self.remote or not self.url):
            raise ValueError("upload goes only with a url that is a local path")
        return self


class SandboxSection(Section):
    """`network` is what the agent and verify may reach, besides the provider's API."""

    image: ImageName | None = None
    snapshot: Reference | None = None
    runtime: RuntimeName | None = None
    name: Name | None = None
    tags: Annotated[Tags, Field(max_length=60)] = {}
    env: Environment = {}
    cpus: Cpus | None = None
    memory: Memory | None = None
    disk: Disk | None = None
    processes: ProcessLimit | None = None
    ttl: Lifetime | None = None
    network: NetworkRules | None = None
    secrets: Annotated[SecretNames, Field(max_length=60)] = []
    volumes: Volumes = {}
    mounts: Mounts = {}

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if self.image and self.snapshot:
            raise ValueError("give an image or a snapshot, not both")
        return self


class Setup(Section):
    """It runs as root, before the agent's network rules apply."""

    command: Command
    network: NetworkRules | None = None


class Prices(Section):
    """In dollars for a million tokens."""

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None


class Agent(Section):
    """`args` go to the agent's CLI. `max_cost` is in dollars, for each attempt."""

    kind: Literal["claude", "codex", "command"]
    prompt: Annotated[str, system_text(1, 512 << 10)] | None = None
    command: Command | None = None
    model: Annotated[str, matching(r"\w[!-~]{0,199}", "must be a model's name")] | None = None
    max_cost: Annotated[Dollars, Field(gt=0)] | None = None
    max_turns: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    prices: Prices | None = None
    base_url: Annotated[str, AfterValidator(web_url)] | None = None
    args: Annotated[list[Argument], Field(max_length=256)] = []

    @model_validator(mode="after")
    def _fits_its_kind(self) -> Self:
        if self.kind == "command":
            needed, idle = "command", ["model", "max_cost", "max_turns", "prices", "base_url", "args"]
        else:
            needed, idle = "prompt", ["command"]
        if given := [name for name in idle if getattr(self, name)]:
            raise ValueError(f"{given[0]} does not apply to kind: {self.kind}")
        if not getattr(self, needed):
            raise ValueError(f"kind: {self.kind} needs a {needed}")
        if self.kind == "codex" and self.max_cost and not self.prices:
            raise ValueError("Codex reports tokens but no cost, so max_cost needs prices: {input: ..., output: ...}")
        return self


class Uploaded(Section):
    """A client uploads the file or the tree at `local`, and names that in `upload`."""

    local: GuestPath | None = None
    upload: ClientId | None = None

    @model_validator(mode="after")
    def _from_somewhere(self) -> Self:
        if not self.local and not self.upload:
            raise ValueError("give the file's text, or {local: PATH}")
        return self


class Verify(Section):
    """`files` has a text or an upload for each path. In a list, each is a local path and the path that it goes to."""

    command: Command
    files: Annotated[
        dict[_PlacedPath, Annotated[str, system_text(0, 1 << 20)] | Uploaded] | list[_PlacedPath],
        Field(max_length=256),
        BeforeValidator(_one_or_more),
    ] = {}


class Lifecycle(Section):
    """`timeout` does not count time in the queue. A `checkpoint_every` of 0 takes none."""

    timeout: Lifetime | None = None
    failure_action: Literal["destroy", "preserve"] = "destroy"
    on_hang: Literal["warn", "cancel"] = "warn"
    on_sandbox_loss: Literal["resume", "fail"] = "resume"
    checkpoint_every: Annotated[Duration, between(0, YEAR, format_duration)] = 300.0
    artifact_patterns: Annotated[
        list[Annotated[str, system_text(1, 500), AfterValidator(_pattern)]],
        Field(max_length=100),
        BeforeValidator(_one_or_more, json_schema_input_type=list[str] | str),
    ] = []
    webhook: Annotated[str, AfterValidator(_hook)] | None = None


class Manifest(Section):
    """A task: from a repository and a prompt or a command, through a sandbox, to a patch."""

    metadata: Metadata = Metadata()
    repository: Repository | None = None
    sandbox: SandboxSection = SandboxSection()
    setup: Annotated[Setup, BeforeValidator(_command_alone, json_schema_input_type=Setup | Command)] | None = None
    agent: Agent
    verify: Annotated[Verify, BeforeValidator(_command_alone, json_schema_input_type=Verify | Command)] | None = None
    attempts: Annotated[int, Field(ge=1, le=MAX_ATTEMPTS)] = 1
    select: Literal["first", "all"] = "first"
    depends_on: Annotated[
        list[TaskId], Field(max_length=100), BeforeValidator(_one_or_more, json_schema_input_type=list[str] | str)
    ] = []
    lifecycle: Lifecycle = Lifecycle()

    def as_given(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class CancelTask(Request):
    reason: TagValue | None = None


class RetryTask(Request):
    """It makes a new task. Repeating the request with the same `id` makes no other."""

    id: TaskId | None = None
    from_checkpoint: bool = False
