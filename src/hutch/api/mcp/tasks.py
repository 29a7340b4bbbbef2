"""Tools for tasks."""

import codecs
from contextlib import aclosing
from typing import Annotated, Any

from mcp.server.mcpserver import Context
from pydantic import Field

from ...models.errors import InvalidError, NotFoundError
from ...models.fields import MAX_OFFSET
from ...models.records import to_json
from ...models.tasks import PATCH, READABLE
from ...tasks import results
from ...tasks.task import Task
from ..context import acted_on, node, project
from .context import request_of
from .output import LIMIT, Clipped, clip, lines

_MANIFEST = """\
Only `agent` is needed: {"kind": "claude" or "codex", "prompt": TEXT}, or {"kind": "command", "command": SHELL}. \
Others: `repository` {"url": HTTPS_URL, "branch"}, `setup` and `verify` (shell commands), `attempts`, \
`sandbox` {"image", "memory"}, `lifecycle` {"timeout": "1h"}."""
# Each could lead past the host's default network.
_BEYOND_A_MODEL = [
    *((section, "network") for section in ("sandbox", "setup", "repository")),
    ("sandbox", "mounts"),
    ("agent", "base_url"),
    ("lifecycle", "webhook"),
]


async def submit_task(call: Context, manifest: Annotated[dict[str, Any], Field(description=_MANIFEST)]) -> str:
    """Start a long job that takes a repository and a prompt or a command to a patch, in a sandbox of its own.
    Returns its id at once, for follow_task."""
    for section, key in _BEYOND_A_MODEL:
        if isinstance(given := manifest.get(section), dict) and given.get(key) not in (None, "none"):
            raise InvalidError(f"{section}.{key}: cannot be given over MCP; the user can, with `hutch task run`")
    request = request_of(call)
    task, _ = await node(request).tasks.submissions.submit(project(request), to_json(manifest), None)
    acted_on(request, task.info.id)
    return f"task {task.info.id}: {task.info.state}"


async def follow_task(
    call: Context,
    task: Annotated[str, Field(description="Its id or name")],
    cursor: Annotated[int, Field(ge=0, le=MAX_OFFSET, description="From the last call, to get only what is new")] = 0,
    wait: Annotated[float, Field(ge=0, le=300, description="Seconds to wait for its end")] = 30,
) -> str:
    """Wait a while for a task to end, and return its state and its log. Once it has ended, also its patch."""
    request = request_of(call)
    found = await node(request).tasks.registry.find(project(request), task)
    await found.news.until(lambda: found.info.ended, wait)
    info, ended, log = found.info, found.info.ended, Clipped(LIMIT // 2)
    state = f"task {info.id}: {info.state}" + "".join(f". {why}" for why in (info.waiting, info.error) if why)
    if not info.pruned_at:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        async with aclosing(results.log_of(found, cursor, False, 0)) as batches:
            async for entries in batches:
                for entry in (each for each in entries if each.stream in READABLE):
                    log.add(
                        f"[{entry.label}: {entry.text}]\n" if entry.stream == "event" else decoder.decode(entry.data)
                    )
                cursor = entries[-1].cursor if entries else cursor
    return lines(clip(state, 2000), log, await _patch(found) if ended else f"[go on with cursor={cursor}]")


async def _patch(task: Task) -> str:
    try:
        pack, entry = await results.find_artifact(task, None, PATCH)
    except NotFoundError:
        return "[it has no patch]"
    start = b""
    async with aclosing(pack.read(entry, 0)) as pieces:
        async for piece in pieces:
            if len(start := start + piece) >= LIMIT:
                break
    cut = entry.size > LIMIT and f"[... cut; `hutch task artifacts {task.info.id}` has all {entry.size} bytes ...]"
    return lines(f"[{PATCH}]" if entry.size else "[it changed nothing]", start[:LIMIT].decode(errors="replace"), cut)
