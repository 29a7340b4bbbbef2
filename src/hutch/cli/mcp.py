"""`hutch mcp`: the daemon's tools, on standard input and output."""

import asyncio
import contextlib
import sys
from collections.abc import AsyncIterator
from typing import Any

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.types import CallToolRequestParams, CallToolResult, ListToolsResult

from ..sdk.endpoint import Endpoint
from .arguments import Parser
from .calls import call

_CONNECT_SECONDS = 30


def mcp(parser: Parser, words: list[str]) -> None:
    parser.parse_args(words)
    asyncio.run(_serve(_reach_the_daemon()))
    sys.stdout.flush()


def _reach_the_daemon() -> str:
    """Starts it, or waits out its restart. Returns its version."""
    return str(call("GET", "/status")["version"])


async def _serve(version: str) -> None:
    async with _connected(Endpoint.find()) as daemon:
        tools = await daemon.list_tools()

        async def list_tools(*_: Any) -> ListToolsResult:
            return tools

        async def call_tool(_: Any, asked: CallToolRequestParams) -> CallToolResult:
            await asyncio.to_thread(_reach_the_daemon)
            return await daemon.call_tool(asked.name, asked.arguments)

        about = {"version": version, "instructions": daemon.instructions}
        server = Server("hutch", on_list_tools=list_tools, on_call_tool=call_tool, **about)  # type: ignore[call-overload]
        async with stdio_server() as streams:
            await server.run(*streams, server.create_initialization_options())


@contextlib.asynccontextmanager
async def _connected(endpoint: Endpoint) -> AsyncIterator[Client]:
    transport = httpx2.AsyncHTTPTransport(uds=endpoint.socket, verify=endpoint.tls if endpoint.is_secure else True)
    timeout = httpx2.Timeout(None, connect=_CONNECT_SECONDS)  # Each tool has a deadline of its own.
    async with httpx2.AsyncClient(transport=transport, headers=endpoint.headers, timeout=timeout) as http:
        url = f"{endpoint.url or 'http://localhost'}/mcp"
        async with Client(streamable_http_client(url, http_client=http, keep_open_on_network_error=True)) as client:
            yield client
