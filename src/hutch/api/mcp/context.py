"""What a tool gets from its call."""

from typing import Annotated, cast

from mcp.server.mcpserver import Context
from pydantic import Field
from starlette.requests import Request

SandboxId = Annotated[str, Field(description="A sandbox's id or name")]


def request_of(call: Context) -> Request:
    return cast(Request, call.request_context.request)
