"""What the API accepts about a sandbox's reach: network rules, secrets, ports, volumes and buckets."""

import contextlib
import posixpath
import re
from collections.abc import Iterable
from functools import partial
from ipaddress import ip_address
from itertools import permutations
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from .errors import InvalidError
from .fields import Disk, GuestPath, Lifetime, Request, Size, between, matching
from .records import Network
from .rules import ALL_PORTS, ANY, host_name, parse_rule
from .units import format_size

MAX_RULES = 1000
MAX_ATTACHED = 16
_MODES: dict[str, dict[str, Any]] = {
    mode: {"allow": allow, "deny": [], "bandwidth": None} for mode, allow in (("public", [ANY]), ("none", []))
}
_RESERVED_PATHS = ("/proc", "/sys", "/dev", "/run/hutch", "/.hutch", "/etc/hosts", "/etc/ssl/certs")
READ_ONLY = ":ro"


def web_url(text: str, login: bool = False, path: bool = True) -> str:
    """Without a last slash. It is never repeated in an error, as it may have a password."""
    url = urlsplit(text := re.sub(r"^(\w+://[^/]*):(?=/|$)", r"\1", text.strip().rstrip("/")))  # An empty port is none.
    if url.scheme not in ("http", "https") or not url.hostname or not re.fullmatch(r"[!-~]+", text) or url.port == 0:
        raise ValueError("must be a URL that starts with http:// or https://")
    if url.query or url.fragment or (url.path and not path) or ("@" in url.netloc and not login):
        raise ValueError(f"must have nothing {'but a host, a port and a path' if path else 'after its host and port'}")
    host_name(url.hostname) or ip_address(url.hostname)
    return text


def _distinct(items: list[str]) -> list[str]:
    return list(dict.fromkeys(items))


def _rule(text: str) -> str:
    if (rule := str(parse_rule(text))) in _MODES:
        raise ValueError(f"{rule!r} is a whole network, not a rule; give it as the network (--network {rule})")
    return rule


def _secret_header(text: str) -> str:
    if not re.fullmatch(r"(?!(host|connection|upgrade|(content|transfer)-.*)$)[a-z0-9_-]{1,64}", name := text.lower()):
        raise ValueError("must be the name of a header that can carry a key")
    return name


def _secret_host(text: str) -> str:
    """Without a port it is 443: another port may be another service, which could repeat the secret."""
    with contextlib.suppress(InvalidError):
        rule = parse_rule(text)
        if rule.by_name and re.fullmatch(r"[^*].*|\*\..+\..+", str(rule.name)) and list(rule.ports[:2]) != [80]:
            return str(rule).removesuffix(":443")
    raise ValueError(f"{text!r:.80} is not an HTTPS host, such as api.example.com, *.example.com or example.com:8443")


def secret_ports(host: str) -> str:
    return f"{host}:443" if parse_rule(host).ports == ALL_PORTS else host


def _secret_value(text: str) -> str:
    """Without what an editor or a shell adds around it."""
    if not re.fullmatch(r"[ -~]{8,8192}", text := text.removeprefix("\ufeff").strip()):
        raise ValueError("must be one line of 8 to 8192 printable ASCII characters")
    return text


def _mount_point(path: str) -> str:
    path = "/" + posixpath.normpath(path).lstrip("/") if path.startswith("/") else ""
    if not path or not path.isprintable() or len(path) > 255:
        raise ValueError("must be an absolute path of up to 255 printable characters")
    if any(_holds(path, reserved) or _holds(reserved, path) for reserved in _RESERVED_PATHS):
        raise ValueError(f"{path} is the sandbox's own, and nothing can be mounted there")
    return path


def _holds(outer: str, inner: str) -> bool:
    return f"{inner}/".startswith(outer.rstrip("/") + "/")


def check_apart(paths: Iterable[str]) -> None:
    for outer, inner in permutations(paths, 2):
        if _holds(outer, inner):
            raise InvalidError(f"{inner} is {'used twice' if outer == inner else f'inside {outer}'}; mount them apart.")


def _apart(given: object) -> object:
    if isinstance(given, dict) and len(given) <= MAX_ATTACHED:
        check_apart(posixpath.normpath(str(path)) for path in given)
    return given


def _bucket_url(text: str) -> str:
    found = re.fullmatch(r"s3://([A-Za-z0-9][\w.-]{1,254})(?:/([^\\]{0,700}))?", text.strip(), re.ASCII)
    if not found or not text.strip().isprintable():
        raise ValueError("must be s3://BUCKET or s3://BUCKET/PREFIX")
    parts = found[2].removesuffix("/").split("/") if found[2] else []
    if {"", ".", ".."} & set(parts):
        raise ValueError("must not have an empty part, '.' or '..' in its prefix")
    return "/".join([f"s3://{found[1]}", *parts])


Rules = Annotated[
    list[Annotated[str, Field(max_length=300), AfterValidator(_rule)]],
    Field(max_length=MAX_RULES),
    AfterValidator(_distinct),
]
Port = Annotated[int, between(1, 65535, str)]
SecretName = Annotated[str, matching(r"[A-Za-z_][A-Za-z0-9_]{0,127}", "must be a variable's name, such as API_KEY")]
SecretNames = Annotated[list[SecretName], Field(max_length=64), AfterValidator(_distinct)]
MountPoint = Annotated[GuestPath, AfterValidator(_mount_point)]
_Attachment = Annotated[
    str,
    matching(r"[\w.-]{1,63}(:ro|:rw)?", "must be a volume's NAME or NAME:ro"),
    AfterValidator(lambda text: text.removesuffix(":rw")),
]
_Key = Annotated[str, AfterValidator(str.strip), matching(r"[!-~]{1,4096}", "must be printable ASCII, with no space")]


class NetworkRules(Request):
    """Or "public", or "none". What is left out stays as it was. `bandwidth` is in bytes a second, each way."""

    allow: Rules = []
    deny: Rules = []
    bandwidth: Annotated[Size, between(1 << 10, 1 << 40, format_size)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_mode(cls, given: object) -> object:
        if isinstance(given, str) and given in _MODES:
            return _MODES[given]
        if not isinstance(given, dict | cls):
            raise ValueError('must be "public", "none", or have lists called allow and deny')
        return given

    def applied_to(self, network: Network) -> Network:
        rules = in_full(network) | self.model_dump(exclude_unset=True)
        return next((mode for mode, meaning in _MODES.items() if rules == meaning), rules)


def in_full(network: Network) -> dict[str, Any]:
    return _MODES[network] if isinstance(network, str) else network


class SetSecret(Request):
    """Without `hosts` or `headers`, a secret that is already there keeps its own."""

    value: Annotated[str, AfterValidator(_secret_value), Field(repr=False)]
    hosts: Annotated[list[Annotated[str, AfterValidator(_secret_host)]], Field(min_length=1, max_length=64)] | None = (
        None
    )
    headers: (
        Annotated[
            list[Annotated[str, AfterValidator(_secret_header)]],
            Field(max_length=16),
        ]
        | None
    ) = None


class Bucket(Request):
    """Without an `endpoint` it is on AWS. Without keys, requests are not signed."""

    url: Annotated[str, AfterValidator(_bucket_url)]
    endpoint: Annotated[str, AfterValidator(partial(web_url, path=False))] | None = None
    region: Annotated[str, matching(r"[A-Za-z0-9_-]{1,64}", "must be a region, such as eu-west-1")] = "us-east-1"
    read_only: bool = False
    access_key: _Key | None = Field(None, repr=False)
    secret_key: _Key | None = Field(None, repr=False)
    session_token: _Key | None = Field(None, repr=False)

    @model_validator(mode="after")
    def _both_keys(self) -> Self:
        if bool(self.access_key) != bool(self.secret_key) or (self.session_token and not self.access_key):
            raise ValueError("give both access_key and secret_key, or neither")
        return self


class MountBucket(Bucket):
    path: MountPoint


class Unmount(Request):
    """With `force`, even if it is in use or has writes pending."""

    path: MountPoint
    force: bool = False


class CreateVolume(Request):
    size: Disk = 1 << 30


class CreatePreview(Request):
    port: Port
    ttl: Lifetime = 3600.0


class OpenTunnel(Request):
    """With `replace`, it takes the port from another tunnel."""

    port: Port
    replace: bool = False


Volumes = Annotated[dict[MountPoint, _Attachment], Field(max_length=MAX_ATTACHED), BeforeValidator(_apart)]
Mounts = Annotated[dict[MountPoint, Bucket], Field(max_length=MAX_ATTACHED), BeforeValidator(_apart)]
