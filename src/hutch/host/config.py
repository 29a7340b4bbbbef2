"""`hutch.toml`."""

import os
import tomllib
from functools import partial
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, ValidationError, ValidationInfo, field_validator

from ..home import Home
from ..models.access import NetworkRules, web_url
from ..models.errors import HostError
from ..models.fields import (
    Cpus,
    Disk,
    Duration,
    Lifetime,
    Memory,
    PoolSize,
    ProcessLimit,
    Request,
    RuntimeName,
    Size,
    between,
    explain,
    matching,
)
from ..models.health import Objective
from ..models.rules import ALL_PORTS, host_name, parse_rule
from ..models.units import format_size

DEFAULT_PORT = 8122
_FIRECRACKER_RELEASES = "https://github.com/firecracker-microvm/firecracker/releases/download"


def _address(text: str) -> str:
    if not (network := parse_rule(text).network) or network.num_addresses > 1:
        raise ValueError(f"{text!r:.80} is not an address, such as 10.0.0.2 or 10.0.0.2:53")
    return text


def _exception(text: str) -> str:
    """Also takes `.example.com`, as NO_PROXY has it."""
    if (rule := parse_rule("*" * text.startswith(".") + text)).ports != ALL_PORTS:
        raise ValueError(f"{text!r:.80} must have no port")
    return str(rule)


def _by_name(url: str) -> str:
    if not host_name(urlsplit(url := web_url(url)).hostname or ""):
        raise ValueError(f"{url!r:.80} must have a name, not an address")
    return url


_Path = Annotated[str, matching("/.*", "must be an absolute path")]
_Share = Annotated[float, Field(ge=0, le=1)]


class _OverDefaults(Request):
    """A table that gives only some keys leaves the others as the field's default has them."""

    @field_validator("*", mode="before")
    @classmethod
    def _over_the_defaults(cls, given: object, about: ValidationInfo) -> object:
        default = cls.model_fields[str(about.field_name)].default
        return vars(default) | given if isinstance(given, dict) and isinstance(default, Request) else given


class Listener(Request):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    tls_certificate: _Path | None = None
    tls_key: _Path | None = None


class Server(Listener):
    tls_names: list[Annotated[str, matching(r"[a-z0-9.:*-]{1,253}", "must be a name or an address")]] = []
    requests_per_second: Annotated[int, Field(ge=1)] = 5000
    stall_limit: Lifetime = 120.0


class Limits(Request):
    cpus: Cpus = 2.0
    memory: Memory = 1 << 30
    disk: Disk = 10 << 30
    processes: ProcessLimit = 512


class Capacity(Request):
    max_sandboxes: Annotated[int, Field(ge=1, le=10_000)] = 1000
    memory_reserve: Size | None = None
    disk_reserve: Size = 1 << 30
    queue_timeout: Annotated[Duration, Field(le=300)] = 5.0


class StorageLevel(Request):
    """It holds when more than that share of `storage` is used, and less than that is `free`."""

    storage: _Share
    free: Size


class Pressure(_OverDefaults):
    warning: StorageLevel = StorageLevel(storage=0.8, free=20 << 30)
    degraded: StorageLevel = StorageLevel(storage=0.9, free=10 << 30)
    critical: StorageLevel = StorageLevel(storage=0.95, free=5 << 30)
    large_disk: Size = 40 << 30
    warning_memory: Size | None = None
    emergency_memory: Size | None = None
    emergency_after: Duration = 10.0
    check_every: Annotated[Lifetime, Field(le=60)] = 5.0


class Logs(Request):
    rotate_at: Size = 64 << 20
    max_size: Size = 10 << 30
    keep: Lifetime = 30 * 86400.0
    keep_audit: Lifetime = 90 * 86400.0


class Tracing(Request):
    endpoint: Annotated[str, AfterValidator(web_url)] | None = None
    headers: dict[str, str] = {}
    sample: _Share = 1.0


class Pool(Request):
    size: PoolSize = 4
    spares: PoolSize = 2


class Snapshots(Request):
    quota: Size = 100 << 30
    max_count: Annotated[int, Field(ge=0, le=100_000)] = 10_000
    kept_before_restore: Annotated[int, Field(ge=1, le=1000)] = 8


class Images(Request):
    max_size: Size = 50 << 30
    insecure_registries: list[str] = Field(default_factory=list)
    step_timeout: Lifetime = 3600.0
    keep_build_steps: Duration = 7 * 86400.0


class Network(Request):
    """`mirrors` go from a URL to the one that stands in for it."""

    default: NetworkRules = NetworkRules()
    resolvers: list[Annotated[str, AfterValidator(_address)]] = []
    proxy: Annotated[str, AfterValidator(partial(web_url, login=True, path=False))] | None = None
    no_proxy: list[Annotated[str, AfterValidator(_exception)]] = []
    ca_files: list[_Path] = []
    mirrors: dict[Annotated[str, AfterValidator(_by_name)], Annotated[str, AfterValidator(web_url)]] = {}


class Previews(Listener):
    url: (
        Annotated[str, matching(r"https?://\*(\.[a-z0-9-]+)+(:\d{1,5})?/?", "must be like https://*.example.com")]
        | None
    ) = None


class Setup(Request):
    debian_mirror: str = "http://deb.debian.org/debian"
    debian_security_mirror: str = "http://deb.debian.org/debian-security"
    runsc: str | None = None
    qemu: str | None = None
    firecracker: str | None = None
    firecracker_releases: Annotated[str, AfterValidator(web_url)] = _FIRECRACKER_RELEASES


_Rate = Annotated[Size, between(1 << 20, 1 << 40, format_size)]


class Runtimes(Request):
    """The rates are each microVM's, a second."""

    default: RuntimeName = "gvisor"
    emulation: bool = False
    start_timeout: Lifetime = 60.0
    circuit_failures: Annotated[int, Field(ge=1)] = 3
    circuit_wait: Lifetime = 30.0
    disk_rate: _Rate = 512 << 20
    disk_operations: Annotated[int, Field(ge=100)] = 50_000
    network_rate: _Rate = 512 << 20


class Timeouts(Request):
    clone: Lifetime = 600.0
    provision: Lifetime = 300.0
    reach: Lifetime = 30.0
    collect: Lifetime = 600.0
    staging: Lifetime = 900.0
    provisioning: Lifetime = 600.0
    completing: Lifetime = 900.0
    task: Lifetime = 86400.0
    grace: Annotated[Duration, Field(le=3600)] = 10.0
    no_output: Lifetime = 1800.0
    no_progress: Lifetime = 3600.0
    no_heartbeat: Lifetime = 300.0
    health_check: Lifetime = 30.0
    slow_follower: Lifetime = 10.0


class Retry(Request):
    """The wait between attempts doubles from `first` to `longest`."""

    attempts: Annotated[int, Field(ge=1, le=1000)]
    first: Lifetime
    longest: Lifetime


class Retries(_OverDefaults):
    git: Retry = Retry(attempts=3, first=5, longest=60)
    provision: Retry = Retry(attempts=2, first=10, longest=30)
    reach: Retry = Retry(attempts=5, first=2, longest=30)
    artifacts: Retry = Retry(attempts=3, first=5, longest=60)
    storage: Retry = Retry(attempts=2, first=1, longest=5)
    webhook: Retry = Retry(attempts=8, first=5, longest=600)


class Retention(Request):
    completed: Lifetime = 7 * 86400.0
    failed: Lifetime = 3 * 86400.0
    cancelled: Lifetime = 86400.0


_Version = Annotated[str, matching(r"\d[\w.-]{0,40}", "must be a version, such as 1.2.3")]


class Tasks(Request):
    concurrency: Annotated[int, Field(ge=1, le=10_000)] | None = None
    queue: Annotated[int, Field(ge=1, le=100_000)] = 1000
    submissions_per_second: Annotated[int, Field(ge=1)] = 100
    max_log: Size = 1 << 30
    max_artifacts: Size = 50 << 30
    resumes: Annotated[int, Field(ge=0, le=1000)] = 3
    checkpoints: Annotated[int, Field(ge=1, le=100)] = 3
    checkpoint_share: Annotated[float, Field(gt=0, le=1)] = 0.02
    circuit_failures: Annotated[int, Field(ge=1)] = 5
    circuit_wait: Lifetime = 60.0
    npm_registry: Annotated[str, AfterValidator(web_url)] = "https://registry.npmjs.org"
    claude_version: _Version = "2.1.358"
    codex_version: _Version = "0.177.4"
    timeouts: Timeouts = Timeouts()
    retries: Retries = Retries()
    retention: Retention = Retention()


class Config(Request):
    server: Server = Server()
    limits: Limits = Limits()
    runtimes: Runtimes = Runtimes()
    capacity: Capacity = Capacity()
    pressure: Pressure = Pressure()
    logs: Logs = Logs()
    tracing: Tracing = Tracing()
    pool: Pool = Pool()
    snapshots: Snapshots = Snapshots()
    images: Images = Images()
    network: Network = Network()
    previews: Previews = Previews()
    tasks: Tasks = Tasks()
    slos: dict[Objective, Annotated[float, Field(gt=0, le=1)]] = {}
    setup: Setup = Setup()


def load_config(home: Home) -> Config:
    try:
        text = home.config.read_text("utf-8-sig") if home.config.exists() else ""
        config = Config.model_validate(tomllib.loads(text))
    except ValidationError as error:
        raise HostError(f"{home.config}: {explain(error.errors())}") from error
    except (ValueError, OSError) as error:
        raise HostError(f"{home.config} is not TOML in UTF-8: {error}") from error
    if port := os.environ.get("HUTCH_PORT", "").strip():
        if not port.isdecimal() or int(port) > 65535:
            raise HostError(f"HUTCH_PORT is {port!r}; it must be a number from 0 to 65535.")
        config.server.port = int(port)
    return config
