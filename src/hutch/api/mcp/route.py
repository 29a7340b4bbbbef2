"""`/mcp`: Streamable HTTP, with no sessions, so that a daemon's restart costs a client nothing."""

import asyncio
from importlib import import_module

from starlette.types import ASGIApp, Receive, Scope, Send


class McpRoute:
    """The SDK takes as long to load as the rest of the daemon, so the first request does that."""

    def __init__(self) -> None:
        self._app: asyncio.Future[ASGIApp] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._app:
            self._app = asyncio.get_running_loop().create_future()
            scope["node"].sandboxes.background.start(self._serve(self._app))
        await (await asyncio.shield(self._app))(scope, receive, send)

    async def _serve(self, app: asyncio.Future[ASGIApp]) -> None:
        try:
            manager = (await asyncio.to_thread(import_module, ".server", __package__)).make_manager()
        except Exception as error:
            return app.set_exception(error)
        async with manager.run():
            app.set_result(manager.handle_request)
            await asyncio.Event().wait()
        return None
