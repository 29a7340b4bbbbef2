"""`hutch.toml`."""

import os
import tomllib
from typing import Annotated

from pydantic import Field, ValidationError

from ..home import Home
from ..models.errors import HostError
from ..models.requests import Cpus, Disk, Duration, Lifetime, Memory, PoolSize, ProcessLimit, Request, Size, explain

DEFAULT_PORT = 8122


class Server(Request):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    requests_per_second: Annotated[int, Field(ge=1)] = 5000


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


class Setup(Request):
    debian_mirror: str = "http://deb.debian.org/debian"
    debian_security_mirror: str = "http://deb.debian.org/debian-security"
    runsc: str | None = None


class Config(Request):
    server: Server = Server()
    limits: Limits = Limits()
    capacity: Capacity = Capacity()
    pool: Pool = Pool()
    snapshots: Snapshots = Snapshots()
    images: Images = Images()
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
