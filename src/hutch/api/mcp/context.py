"""What a tool gets from its call."""

from typing import Annotated, cast

from mcp.server.mcpserver import Context
from pydantic import Field
from starlette.requests import Request

from ...sandboxes import processes
from ...sandboxes.sandbox import Sandbox

SandboxId = Annotated[str, Field(description="A sandbox's id or name")]


async def expanded(sandbox: Sandbox, path: str) -> str:
    """A model takes `~` to mean what it does in the shell."""
    first, slash, rest = path.partition("/")
    return await processes.home_of(sandbox, sandbox.info.user) + slash + rest if first == "~" else path


def request_of(call: Context) -> Request:
    return cast(Request, call.request_context.request)
