"""The official MCP client, over each transport."""

import asyncio
import contextlib

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from .daemon import HUTCH


class Tools:
    def __init__(self, client):
        self.client = client

    async def content(self, tool, refused=False, /, **arguments):
        result = await self.client.call_tool(tool, arguments)
        assert result.is_error == refused, result.content
        return result.content

    async def text(self, tool, /, **arguments):
        return (await self.content(tool, **arguments))[0].text

    async def refusal(self, tool, /, **arguments):
        return (await self.content(tool, True, **arguments))[0].text


def use_tools(daemon, transport, work, mode="auto", token=None):
    async def run():
        async with contextlib.AsyncExitStack() as undo:
            server = StdioServerParameters(command=HUTCH, args=["mcp"], env=daemon.env)
            if transport == "http":
                headers = {"Authorization": f"Bearer {token or (daemon.home / 'token').read_text().strip()}"}
                http = await undo.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
                server = streamable_http_client(f"{daemon.status()['url']}/mcp", http_client=http)
            return await work(Tools(await undo.enter_async_context(Client(server, mode=mode))))

    return asyncio.run(run())
