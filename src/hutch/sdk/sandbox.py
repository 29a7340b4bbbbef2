"""A sandbox."""

import contextlib
import threading
from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

from ..models.errors import HutchError, InvalidError
from ..models.records import Event, Preview, ProcessInfo, SandboxInfo, SnapshotInfo, from_json
from ..models.units import parse_size
from .client import Client, as_bytes, new_id, segment
from .files import AsyncFiles, Path
from .handle import Connected, Connection, Duration, HasId, create, reference_to, tag_query
from .lease import LEASE_SECONDS, keep_renewing
from .output import MAX_OUTPUT, Result
from .ports.handle import AsyncPortLink, OnError
from .process import AsyncProcess
from .reach import Bucket, BucketOptions, Network
from .snapshot import SnapshotBase
from .visit import Timeline
lazy from ..models.code import CodeContext, CodeEvent
lazy from .code import CodeOptions, CodeResult, collect, stream
lazy from .ports.carrier import Forwarder, Tunneller

if TYPE_CHECKING:
    from .ports.carrier import Carrier

Command = str | Sequence[Path]
_Events = list[Event]
_ProcessInfos = list[ProcessInfo]
_Sandboxes = list["AsyncSandbox"]


class ForkOptions(TypedDict, total=False):
    cpus: float | None
    memory: int | str | None
    disk: int | str | None
    processes: int | None
    tags: Mapping[str, str] | None
    env: Mapping[str, str] | None
    ttl: Duration | None
    on_expiry: Literal["destroy", "pause"] | None
    idle_pause: Duration | None
    lease: Duration | None
    network: Network | None
    secrets: Sequence[str] | None


class Options(Connection, ForkOptions, total=False):
    image: str | None
    snapshot: str | HasId | None
    runtime: str | None
    volumes: Mapping[str, str] | None
    mounts: Mapping[str, Bucket] | None


class AsyncSnapshot(SnapshotBase):
    """A sandbox's state at one moment. It never changes, and outlives the sandbox."""

    async def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> _Sandboxes:
        """That many new sandboxes, or none."""
        return await _fork(self._client, self._path, count, options)


class AsyncSandbox(Connected):
    """An isolated Linux machine. In a `with` block it is destroyed at the end, or soon after this process dies."""

    def __init__(self, client: Client, info: SandboxInfo) -> None:
        self.id, self.name = info.id, info.name
        self._client, self._path, self.last_seen = client, f"/sandboxes/{info.id}", info
        self._timeline = Timeline(client, info.generation)
        self._renewing: threading.Event | None = None
        self.files = AsyncFiles(self._timeline, self._path)

    def __repr__(self) -> str:
        return f"<Sandbox {self.name or self.id}>"

    @classmethod
    async def create(cls, *, name: str | None = None, **options: Unpack[Options]) -> Self:
        """Returns when the sandbox is ready for a command. Raises HostFullError if there is no room for it."""
        return await cls._create({"name": name, **options})

    @classmethod
    async def get_or_create(cls, name: str, **options: Unpack[Options]) -> Self:
        """The running or paused sandbox called `name`, as it is, or else a new one. A failed one is replaced."""
        return await cls._create({"name": name, "reuse": True, **options})

    @classmethod
    async def get(cls, reference: str, **connection: Unpack[Connection]) -> Self:
        """By id, name or a unique id prefix of at least four characters."""
        client = cls._connect(connection)
        return cls(client, from_json(SandboxInfo, await client.call("GET", f"/sandboxes/{segment(reference)}")))

    @classmethod
    async def list(
        cls, tags: Mapping[str, str] | None = None, *, destroyed: bool = False, **connection: Unpack[Connection]
    ) -> Sequence[Self]:
        """Those that have all of `tags`, newest first."""
        client = cls._connect(connection)
        query = {"tag": tag_query(tags), "destroyed": destroyed, "limit": 1000}
        return [
            cls(client, from_json(SandboxInfo, each)) for each in await client.pages("/sandboxes", "sandboxes", query)
        ]

    async def info(self) -> SandboxInfo:
        return self._see(await self._client.call("GET", self._path))

    async def history(self) -> _Events:
        events = await self._client.pages("/events", "events", {"sandbox": self.id, "limit": 1000})
        return [from_json(Event, event) for event in events]

    async def extend(self, ttl: Duration | None) -> SandboxInfo:
        """Lets it live for `ttl` from now, or with None until it is destroyed."""
        return self._see(await self._client.call("POST", f"{self._path}/extend", {"ttl": ttl}))

    async def snapshot(
        self,
        name: str | None = None,
        *,
        tags: Mapping[str, str] | None = None,
        ttl: Duration | None = None,
        files_only: bool = False,
        replace: bool = False,
    ) -> AsyncSnapshot:
        """Returns when it is on disk. With `replace`, a snapshot that has the name gives it up."""
        options = {"name": name, "tags": tags, "ttl": ttl, "files_only": files_only, "replace": replace}
        made = await create(self._client, f"{self._path}/snapshots", options)
        return AsyncSnapshot(self._client, from_json(SnapshotInfo, made))

    async def fork(self, count: int = 1, **options: Unpack[ForkOptions]) -> _Sandboxes:
        """That many copies of it as it is now, or none. `tags` and `env` add to its own."""
        return await _fork(self._client, self._path, count, options)

    async def restore(self, snapshot: str | HasId, *, discard: bool = False) -> SandboxInfo:
        """Rewinds it to a snapshot in its history. Unless told to `discard` the state that it leaves, saves that."""
        request = {"snapshot": reference_to(snapshot), "discard": discard}
        return self._see(await create(self._client, f"{self._path}/restore", request))

    async def pause(self) -> SandboxInfo:
        """Moves it to disk. Calls that are under way wait for `resume`, and new ones raise PausedError."""
        return self._see(await self._client.call("POST", f"{self._path}/pause"))

    async def resume(self, ttl: Duration | None = None) -> SandboxInfo:
        return self._see(await self._client.call("POST", f"{self._path}/resume", {"ttl": ttl}))

    async def set_network(self, network: Network) -> SandboxInfo:
        """Rules that are left out stay. Connections that the new ones forbid have been cut when this returns."""
        return self._see(await self._client.call("PATCH", self._path, {"network": network}))

    async def set_secrets(self, names: Sequence[str]) -> SandboxInfo:
        """Replaces its list. Commands that start from now on have their placeholders."""
        return self._see(await self._client.call("PATCH", self._path, {"secrets": names}))

    async def mount(self, path: Path, url: str, **options: Unpack[BucketOptions]) -> SandboxInfo:
        """Mounts `s3://BUCKET/PREFIX`. The keys stay on the host, and mounting it again replaces them."""
        return self._see(await self._client.call("POST", f"{self._path}/mount", {"path": path, "url": url, **options}))

    async def unmount(self, path: Path, *, force: bool = False) -> SandboxInfo:
        """Unless it is forced, raises UnflushedError if writes cannot be flushed, and ConflictError if it is in use."""
        return self._see(await self._client.call("POST", f"{self._path}/unmount", {"path": path, "force": force}))

    async def preview(self, port: int, *, ttl: Duration = "1h") -> Preview:
        """A URL for the HTTP server on that port, which works for whoever has it."""
        return from_json(Preview, await self._client.call("POST", f"{self._path}/previews", {"port": port, "ttl": ttl}))

    async def forward(
        self, port: int, local_port: int = 0, *, host: str = "127.0.0.1", on_error: OnError | None = None
    ) -> AsyncPortLink:
        """Brings its `port` to this machine: by default to any free port."""
        return await self._link(Forwarder(self._client.endpoint, self._path, port, (host, local_port or 0), on_error))

    async def tunnel(
        self, port: int, local_port: int | None = None, *, host: str = "localhost", on_error: OnError | None = None
    ) -> AsyncPortLink:
        """Has its own localhost:`port` lead to `host`, as this machine sees that: by default to the same port."""
        local = host, port if local_port is None else local_port
        return await self._link(Tunneller(self._client.endpoint, self._path, port, local, on_error))

    async def destroy(self, *, force: bool = False) -> None:
        """Works in any state, and again. Unless forced, raises UnflushedError if writes to a bucket would be lost."""
        if self._renewing:
            self._renewing.set()
        await self._client.call("DELETE", self._path, query={"force": force or None})

    async def run(
        self,
        command: Command,
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: bytes | str = b"",
        timeout: Duration | None = None,
        max_output: int | str = MAX_OUTPUT,
    ) -> Result:
        """Runs a command to its end; a string runs in a shell. A non-zero exit or a timeout is a result, not an
        error. The result keeps the first `max_output` bytes of each stream."""
        if command is None:
            raise InvalidError("command: must be a list or a string")
        stdin, max_output = as_bytes(stdin or b"", "stdin"), parse_size(max_output)
        process, visit = AsyncProcess(self._timeline, self._path, new_id()), self._timeline.visit()
        start = _start_request(process.id, command, cwd, env, user, timeout)
        try:
            if not stdin:
                return await process._collect(visit, max_output, start)
            await visit.call("POST", f"{self._path}/processes", start | {"stdin": True})
            await process._write(visit, stdin, close=True)
            return await process._collect(visit, max_output, None)
        except Exception:
            raise
        except BaseException:  # Interrupted or cancelled: nobody is left to want the result.
            with contextlib.suppress(HutchError):
                await visit.call("POST", f"{process._path}/signal", {}, patience=0)
            raise

    async def start(
        self,
        command: Command | None = None,
        *,
        cwd: Path | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        timeout: Duration | None = None,
        stdin: bool = True,
        pty: bool | tuple[int, int] = False,
        attach: bool = False,
        id: str | None = None,
    ) -> AsyncProcess:
        """Starts a command in the background, or with none the user's login shell.

        `pty` gives it a terminal, of that many rows and columns. With `attach`, this client holds the terminal:
        it is hung up if the client stops reading its output without calling `detach`. Starting an `id` a second
        time returns the first process.
        """
        id, viewer = id or new_id(), new_id() if attach else None
        size = {} if pty is True else dict(zip(("rows", "columns"), pty, strict=True)) if pty else None
        start = _start_request(id, command, cwd, env, user, timeout) | {"stdin": stdin, "pty": size, "viewer": viewer}
        await self._timeline.visit().call("POST", f"{self._path}/processes", start)
        return AsyncProcess(self._timeline, self._path, id, viewer)

    async def process(self, id: str, *, attach: bool = False) -> AsyncProcess:
        """Finds a process again, by its id or a unique prefix of it."""
        found = await self._timeline.visit().call(
            "GET", f"{self._path}/processes/{segment(id)}", query={"prefix": True}
        )
        return AsyncProcess(self._timeline, self._path, found["id"], new_id() if attach else None)

    async def processes(self) -> _ProcessInfos:
        """Those that are running and the last thousand that ended, oldest first."""
        found = await self._timeline.visit().call("GET", f"{self._path}/processes")
        return [from_json(ProcessInfo, each) for each in found["processes"]]

    async def run_code(
        self, code: str, *, max_output: int | str = MAX_OUTPUT, **options: Unpack[CodeOptions]
    ) -> CodeResult:
        """Runs it in a Jupyter kernel, which keeps its variables. An exception or a timeout is a result."""
        return await collect(self.stream_code(code, **options), parse_size(max_output))

    def stream_code(self, code: str, **options: Unpack[CodeOptions]) -> AsyncGenerator[CodeEvent]:
        """As `run_code`, event by event. Closing it early interrupts the code."""
        return stream(self._timeline.visit(), self._path, code, options)

    async def contexts(self) -> Sequence[CodeContext]:
        found = await self._timeline.visit().call("GET", f"{self._path}/contexts")
        return [from_json(CodeContext, each) for each in found["contexts"]]

    async def remove_context(self, name: str) -> None:
        """With its variables. Code that is running there ends."""
        await self._timeline.visit().call("DELETE", f"{self._path}/contexts/{segment(name)}")

    async def __aenter__(self) -> Self:
        if not self.last_seen.lease:
            await self._client.call("PUT", f"{self._path}/lease", {"lease": LEASE_SECONDS})
        self._hold(self.last_seen.lease or LEASE_SECONDS)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.destroy()

    async def _link(self, carrier: Carrier) -> AsyncPortLink:
        try:
            await self._client.transport.offload(carrier.open)
        except BaseException:
            carrier.stop()
            raise
        return AsyncPortLink(self._client.transport, carrier)

    def _hold(self, lease: float) -> None:
        self._renewing = self._renewing or keep_renewing(self._client.endpoint, self._path, lease)

    def _see(self, described: dict[str, Any]) -> SandboxInfo:
        self.last_seen = from_json(SandboxInfo, described)
        self._timeline.generation = self.last_seen.generation
        return self.last_seen

    @classmethod
    async def _create(cls, options: dict[str, Any]) -> Self:
        client = cls._connect({"url": options.pop("url", None), "token": options.pop("token", None)})
        request = options | {"snapshot": options.get("snapshot") and reference_to(options["snapshot"])}
        for kind in ("volumes", "mounts"):
            if isinstance(by_path := request.get(kind), Mapping):
                request[kind] = {str(path): each for path, each in by_path.items()}
        return cls._made(client, await create(client, "/sandboxes", request), options)

    @classmethod
    def _made(cls, client: Client, described: dict[str, Any], options: Mapping[str, object]) -> Self:
        sandbox = cls(client, from_json(SandboxInfo, described))
        if options.get("lease") and sandbox.last_seen.lease:
            sandbox._hold(sandbox.last_seen.lease)
        return sandbox


async def _fork(client: Client, path: str, count: int, options: ForkOptions) -> _Sandboxes:
    made = await create(client, f"{path}/fork", {"count": count, **options})
    return [AsyncSandbox._made(client, each, options) for each in made["sandboxes"]]


def _start_request(
    id: str,
    command: Command | None,
    cwd: Path | None,
    env: Mapping[str, str] | None,
    user: str | None,
    timeout: Duration | None,
) -> dict[str, object]:
    given = {"cwd": cwd, "env": dict(env) if env else None, "user": user, "timeout": timeout}
    return {"id": id, "command": command} | {name: value for name, value in given.items() if value is not None}
