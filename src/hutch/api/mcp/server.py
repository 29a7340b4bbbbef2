"""The tools, put together."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations
from pydantic import ValidationError

from ...models.errors import HutchError, InvalidError
from ...models.fields import explain
from ...operations.status import VERSION
from ..context import caller
from . import files, running, sandboxes, tasks
from .context import request_of
from .output import clip

_INSTRUCTIONS = """\
Hutch gives you disposable Linux machines, called sandboxes. Make one with create_sandbox, pass its id to the other \
tools, and destroy it when you are done. A sandbox cannot see the user's own files. Take a snapshot before a risky \
step, to restore it if that goes wrong, and fork to try several ways at once."""
_READING = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_ADDING = ToolAnnotations(read_only_hint=False, destructive_hint=False)
_CHANGING = ToolAnnotations(read_only_hint=False, destructive_hint=True)
Tool = Callable[..., Awaitable[Any]]
_TOOLS: list[tuple[Tool, ToolAnnotations]] = [
    (sandboxes.create_sandbox, _ADDING),
    (sandboxes.list_sandboxes, _READING),
    (sandboxes.destroy_sandbox, _CHANGING),
    (running.run, _CHANGING),
    (running.run_code, _CHANGING),
    (files.read_file, _READING),
    (files.write_file, _CHANGING),
    (files.edit_file, _CHANGING),
    (sandboxes.snapshot, _ADDING),
    (sandboxes.restore, _CHANGING),
    (sandboxes.fork, _ADDING),
    (sandboxes.preview, _ADDING),
    (tasks.submit_task, _ADDING),
    (tasks.follow_task, _READING),
]


def make_manager() -> StreamableHTTPSessionManager:
    server = MCPServer("hutch", instructions=_INSTRUCTIONS, version=VERSION, log_level="WARNING")
    for tool, hints in _TOOLS:
        server.add_tool(
            _guarded(tool, hints is not _READING),
            description=inspect.getdoc(tool),
            annotations=hints,
            structured_output=False,
        )
    # The gate has seen a token, which a page that rebinds its name does not have.
    security = TransportSecuritySettings(enable_dns_rebinding_protection=False)
    server.streamable_http_app(
        stateless_http=True, json_response=True, json_cancel_on_disconnect=True, transport_security=security
    )
    return server.session_manager


def _guarded(tool: Tool, changes: bool) -> Tool:
    """The SDK shows a model the message of no error but a ToolError."""

    @functools.wraps(tool)
    async def guard(**arguments: Any) -> Any:
        request, status = request_of(arguments["call"]), HutchError.status
        try:
            caller(request).require("user" if changes else "read-only")
            result, status = await tool(**arguments), 200
            return result
        except ValidationError as error:
            status = InvalidError.status
            raise ToolError(explain(error.errors())) from None
        except HutchError as error:
            status = error.status
            raise ToolError(clip(str(error))) from None
        finally:
            if changes:
                request.scope["auditing"].record(request.scope, "mcp", tool.__name__, status)

    return guard
