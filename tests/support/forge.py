"""A git server, which is git's own `http-backend`, and a receiver of webhooks. Both can be told to misbehave."""

import asyncio
import base64
import contextlib
import os
import subprocess

from aiohttp import web

TOKEN = "made-up-git-token-0123456789"
_IDENTITY = {f"GIT_{who}_{what}": "t@example.com" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
_ENVIRONMENT = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1", **_IDENTITY}


def git(directory, *arguments, input=None):
    command = ["git", "-C", directory, "-c", "protocol.file.allow=always", *arguments]
    done = subprocess.run(command, env=_ENVIRONMENT, input=input, capture_output=True)
    assert not done.returncode, done.stderr
    return done.stdout.decode().strip()


def commit(directory, files):
    """Makes the repository if there is none. Returns the commit."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    git(directory, "init", "-q", "-b", "main")
    git(directory, "add", "--force", *files)
    git(directory, "commit", "-qm", "change")
    return git(directory, "rev-parse", "HEAD")


class Forge:
    """A repository whose name starts with `private`, and any push, needs TOKEN.

    `mood` is asked before each request, and gives None, a status to fail with, "cut", or seconds to wait.
    `hooks` has each webhook's headers and body, and `hook_statuses` the next answers.
    """

    def __init__(self, directory):
        self.directory, self.mood, self.hooks, self.hook_statuses = directory, lambda: None, [], []
        directory.mkdir()

    def add_routes(self, router):
        router.add_route("*", "/git/{path:.*}", self._git)
        router.add_post("/hook", self._hook)

    def url(self, name, host="git.example.com"):
        return f"https://{host}/git/{name}"

    async def _hook(self, request):
        self.hooks.append((request.headers, await request.read()))
        return web.Response(status=self.hook_statuses.pop(0) if self.hook_statuses else 204)

    async def _git(self, request):
        if isinstance(mood := self.mood(), int):
            return web.Response(status=mood)
        await asyncio.sleep(mood if isinstance(mood, float) else 0)
        login = base64.b64decode(request.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        path = request.match_info["path"]
        if (path.startswith("private") or "receive-pack" in request.path_qs) and not login.endswith(f":{TOKEN}"):
            return web.Response(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        body = await request.read()
        env = _ENVIRONMENT | {
            "GIT_PROJECT_ROOT": str(self.directory),
            "GIT_HTTP_EXPORT_ALL": "1",
            "GIT_PROTOCOL": request.headers.get("Git-Protocol", ""),
            "REMOTE_USER": "anybody",
            "REQUEST_METHOD": request.method,
            "PATH_INFO": f"/{path}",
            "QUERY_STRING": request.query_string,
            "CONTENT_TYPE": request.content_type,
        }
        done = await asyncio.to_thread(
            subprocess.run, ["git", "http-backend"], input=body, env=env, capture_output=True
        )
        head, _, content = done.stdout.partition(b"\r\n\r\n")
        headers = dict(line.split(": ", 1) for line in head.decode().splitlines())
        response = web.StreamResponse(status=int(headers.pop("Status", "200")[:3]), headers=headers)
        with contextlib.suppress(ConnectionError):  # Its client has been ended.
            await response.prepare(request)
            await response.write(content[: len(content) // 2] if mood == "cut" else content)
            if mood == "cut" and request.transport:
                request.transport.abort()
        return response
