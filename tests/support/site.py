"""The web server of the tests' internet. It answers for every name, on 80, 443 and 8443."""

import asyncio
import gzip
import hashlib

from aiohttp import WSMsgType, web

from hutch.network.authority import Authority, new_authority

from .forge import Forge
from .models import Model

UNTRUSTED = "untrusted.example.com"


class Site:
    """`requests` has the headers and the target of each. `directory` is at /files, and at /private for any login."""

    def __init__(self, directory, authority):
        self.directory, self.requests, self._authority = directory, [], authority
        self.go_on = asyncio.Event()
        directory.mkdir()
        app = web.Application(middlewares=[self._noting], client_max_size=1 << 30)
        for handler in (self.hello, self.mirror, self.trickle, self.upload, self.socket, self.zeros):
            app.router.add_route("*", f"/{handler.__name__}", handler)
        self.forge, self.model = Forge(directory.with_name("git")), Model()
        self.forge.add_routes(app.router)
        self.model.add_routes(app.router)
        app.router.add_static("/files", directory, show_index=True, follow_symlinks=True)
        app.router.add_static("/private", directory)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)

    async def start(self, listen):
        stranger, tls = Authority(new_authority()), self._authority.context_for("unnamed.invalid")

        def choose(connection, name, _):
            if name:
                connection.context = (stranger if name == UNTRUSTED else self._authority).context_for(name)

        tls.sni_callback = choose
        await self._runner.setup()
        for port in (80, 443, 8443):
            await web.SockSite(self._runner, listen(port), ssl_context=None if port == 80 else tls).start()

    async def stop(self):
        await self._runner.cleanup()

    @web.middleware
    async def _noting(self, request, handler):
        self.requests.append({"target": request.path_qs, **{k.lower(): v for k, v in request.headers.items()}})
        if request.path.startswith("/private") and "Authorization" not in request.headers:
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="tests"'})
        return await handler(request)

    async def hello(self, request):
        return web.Response(text=f"hello from {request.host}")

    async def mirror(self, request):
        """Repeats the credentials, in a header and in the body."""
        given = request.headers.get("Authorization", "")
        self.requests[-1]["body"] = await request.text()
        if "gzip" in request.query:
            return web.Response(body=gzip.compress(given.encode()), headers={"Content-Encoding": "gzip"})
        return web.Response(text=given, headers={"X-Given": given})

    async def trickle(self, request):
        """One event, and after `go_on` the credentials, a byte at a time."""
        self.go_on.clear()
        await (response := web.StreamResponse(headers={"Content-Type": "text/event-stream"})).prepare(request)
        await response.write(b"data: first\n\n")
        await self.go_on.wait()
        for byte in request.headers.get("Authorization", "").encode():
            await response.write(bytes([byte]))
            await asyncio.sleep(0.002)
        return response

    async def upload(self, request):
        digest = hashlib.sha256()
        async for data in request.content.iter_any():
            digest.update(data)
        return web.Response(text=digest.hexdigest())

    async def socket(self, request):
        await (socket := web.WebSocketResponse()).prepare(request)
        await socket.send_str(request.headers.get("Authorization", ""))
        async for message in socket:
            await (socket.send_str if message.type == WSMsgType.TEXT else socket.send_bytes)(message.data)
        return socket

    async def zeros(self, request):
        size, piece = int(request.query["size"]), bytes(1 << 20)
        await (response := web.StreamResponse(headers={"Content-Length": str(size)})).prepare(request)
        for start in range(0, size, len(piece)):
            await response.write(piece[: size - start])
        return response
