"""The daemon's calls on an agent about buckets."""

from collections.abc import Mapping
from types import NoneType
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field

from ..models.errors import ConflictError, HutchError, InvalidError
from ..models.records import SandboxInfo
from ..network.hub import HUB_ADDRESS
from ..network.orders import BUCKET_PORT
from ..telemetry.logs import log
from .access import mount_id, prefix_of
from .channel import CALL_SECONDS
from .machine import Machine

_FLUSH_SECONDS, _MOUNT_SECONDS, _GLANCE_SECONDS = 270, 60, 2
_Paths = Annotated[list[Annotated[str, Field(max_length=4096)]], Field(max_length=100)]


class Pending(BaseModel):
    """`stuck` are some of the files that were closed and could not be sent, and `open` some of the rest."""

    stuck: _Paths = []
    open: _Paths = []
    count: Annotated[int, Field(ge=0, lt=1 << 32)] = 0
    error: Annotated[str, Field(max_length=300)] = ""

    @classmethod
    def of(cls, paths: list[str]) -> Self:
        return cls.model_construct(stuck=paths, count=len(paths))

    @property
    def paths(self) -> list[str]:
        return [ascii(path)[1:-1] if not path.isprintable() else path for path in (*self.stuck, *self.open)]

    def __str__(self) -> str:
        more = self.count - len(named := self.paths[:5])
        return ", ".join(path[:200] for path in named) + (f" and {more} more" if more > 0 else "")


def has_writable(info: SandboxInfo) -> bool:
    return any(not mount["read_only"] for mount in info.mounts.values())


async def mount(machine: Machine, path: str, bucket: Mapping[str, Any]) -> None:
    """The machine must have been granted it."""
    arguments = {"id": mount_id(path, bucket), "path": path, "prefix": prefix_of(bucket)}
    arguments |= {"read_only": bucket["read_only"], "endpoint": f"http://{HUB_ADDRESS}:{BUCKET_PORT}"}
    try:
        await machine.channel.call("mount", arguments, NoneType, seconds=_MOUNT_SECONDS)
    except (InvalidError, ConflictError) as error:
        raise type(error)(f"Cannot mount {bucket['url']} at {path}. {error}") from None


async def flush(
    machine: Machine,
    info: SandboxInfo,
    path: str | None = None,
    *,
    last: bool = False,
    saving: bool = False,
    wait: bool = True,
) -> Pending:
    """Of one mount or of all. The `last` one kills the sandbox's commands first. Without `wait` it only looks."""
    if not has_writable(info):
        return Pending()
    seconds, margin = (_FLUSH_SECONDS, CALL_SECONDS) if wait else (0, _GLANCE_SECONDS)
    arguments = {"seconds": seconds, "id": path and mount_id(path, info.mounts[path]), "last": last, "saving": saving}
    try:
        await machine.channel.call("ping", {}, NoneType, seconds=margin, urgent=True)  # A dead agent costs no more.
        return await machine.channel.call("flush", arguments, Pending, seconds=seconds + margin, urgent=True)
    except HutchError as error:
        log.warning("an agent did not flush its buckets", sandbox=info.id, error=str(error))
        writable = [each for each, bucket in info.mounts.items() if not bucket["read_only"] and path in (None, each)]
        return Pending.of([f"{each} (its agent did not say which files)" for each in writable])


async def unmount(machine: Machine, path: str, bucket: Mapping[str, Any], force: bool) -> bool:
    """False, and it stays, if writes are pending."""
    return await machine.channel.call("unmount", {"id": mount_id(path, bucket), "force": force}, bool)
