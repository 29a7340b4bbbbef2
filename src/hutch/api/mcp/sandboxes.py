"""Tools for a sandbox's life."""

from typing import Annotated, Literal

from mcp.server.mcpserver import Context
from pydantic import Field

from ...models.access import CreatePreview
from ...models.records import SandboxInfo
from ...models.requests import CreateSandbox, Fork, Restore, TakeSnapshot
from ...models.rules import describe_network
from ..context import acted_on, find, node, project, service
from .context import SandboxId, request_of
from .output import clip, lines

_IDLE_PAUSE, _MOST_LISTED = "15m", 100


async def create_sandbox(
    call: Context,
    image: Annotated[
        str | None,
        Field(
            description="'base' (the default) is Debian with Python, pip, git and curl. For run_code choose "
            "'code-interpreter', which adds Jupyter, numpy, pandas and matplotlib; its first use takes a minute or two."
        ),
    ] = None,
    snapshot: Annotated[str | None, Field(description="Start from this snapshot instead of an image")] = None,
    name: str | None = None,
    memory: Annotated[str | None, Field(description="Such as '2G'")] = None,
    network: Annotated[Literal["default", "none"], Field(description="'none' cuts it off")] = "default",
    ttl: Annotated[str, Field(description="It is destroyed after this long")] = "24h",
) -> str:
    """Create an isolated Linux machine, and return its id. Commands run there as root, in /workspace.
    It keeps its files and processes until it is destroyed."""
    request = request_of(call)
    fields = {"image": image, "snapshot": snapshot, "name": name, "memory": memory, "ttl": ttl}
    rules = None if network == "default" else network
    wanted = CreateSandbox.model_validate(fields | {"network": rules, "idle_pause": _IDLE_PAUSE})
    made, _ = await service(request).create(project(request), wanted)
    acted_on(request, made.info.id)
    return _describe(made.info)


async def list_sandboxes(call: Context) -> str:
    """List the sandboxes that there are, newest first."""
    request = request_of(call)
    found, more = await service(request).directory.page(project(request), {}, False, None, _MOST_LISTED)
    return clip(lines(*map(_describe, found), more and "[... older ones were cut ...]")) or "There are none."


async def destroy_sandbox(call: Context, sandbox: SandboxId) -> str:
    """Destroy a sandbox, with its files. Its snapshots stay."""
    await service(request := request_of(call)).mounts.destroy(found := await find(request, sandbox), force=False)
    return f"Sandbox {found.info.id} has been destroyed."


async def snapshot(call: Context, sandbox: SandboxId, name: str | None = None) -> str:
    """Save a sandbox's files, processes and variables, and return the snapshot's id. The sandbox goes on running.
    An earlier snapshot with the same name keeps only its id."""
    request = request_of(call)
    wanted = TakeSnapshot(name=name, replace=bool(name))
    info, _ = await service(request).taking.take(await find(request, sandbox), wanted, None)
    acted_on(request, info.id)
    return f"snapshot {info.id}"


async def restore(
    call: Context, sandbox: SandboxId, snapshot: Annotated[str, Field(description="Its id or name")]
) -> str:
    """Rewind a sandbox to one of its snapshots: files, processes and variables. It keeps its id."""
    request = request_of(call)
    await service(request).rewinds.restore(found := await find(request, sandbox), Restore(snapshot=snapshot), None)
    return f"Sandbox {found.info.id} is back at snapshot {snapshot}."


async def fork(call: Context, sandbox: SandboxId, count: Annotated[int, Field(ge=1, le=32)] = 1) -> str:
    """Make independent running copies of a sandbox as it is now, and return their ids."""
    request = request_of(call)
    forks = await service(request).forks.fork(await find(request, sandbox), Fork(count=count), None)
    acted_on(request, *(each.id for each in forks))
    return lines(*map(_describe, forks))


async def preview(call: Context, sandbox: SandboxId, port: int) -> str:
    """Return a URL, good for an hour, at which the user's browser reaches the web server on a sandbox's port.
    Start the server first, with `run` in the background."""
    request = request_of(call)
    made = service(request).previews.create(
        await find(request, sandbox), CreatePreview(port=port), node(request).previews
    )
    return made.url


def _describe(info: SandboxInfo) -> str:
    name, until = (
        f" ({info.name})" * bool(info.name),
        info.expires_at and f", until {info.expires_at:%Y-%m-%d %H:%M} UTC",
    )
    network = describe_network(info.network)
    return f"sandbox {info.id}{name}: {info.state}, image {info.image}, network {network:.200}{until or ''}"
