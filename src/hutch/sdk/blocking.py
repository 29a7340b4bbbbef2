"""The blocking classes: the asynchronous ones, method for method, over the blocking transport."""

import builtins
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Mapping
from functools import wraps
from typing import Any, Concatenate, Self, Unpack

from ..models.records import FileEvent, ProcessInfo, SandboxInfo, SnapshotInfo
from .client import blocking_client
from .drive import drive, drive_each
from .files import AsyncFiles, AsyncWatch
from .handle import Connection, HasId
from .images import AsyncImages
from .pools import AsyncPools
from .ports.handle import AsyncPortLink
from .process import AsyncProcess
from .sandbox import AsyncSandbox, AsyncSnapshot, Options
from .secrets import AsyncSecrets
from .volumes import AsyncVolumes


def _blocking[**P, R](method: Callable[Concatenate[Any, P], Awaitable[R]]) -> Callable[Concatenate[Any, P], R]:
    return _wrapping(method, lambda result: result)


def _wrapping[**P, R, W](
    method: Callable[Concatenate[Any, P], Awaitable[R]], wrap: Callable[[R], W]
) -> Callable[Concatenate[Any, P], W]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> W:
        return wrap(drive(method(self._inner, *args, **kwargs)))

    return call


def _iterating[**P, R](
    method: Callable[Concatenate[Any, P], AsyncGenerator[R]],
) -> Callable[Concatenate[Any, P], Generator[R]]:
    @wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[R]:
        return drive_each(method(self._inner, *args, **kwargs))

    return call


class Process:
    __doc__ = AsyncProcess.__doc__

    def __init__(self, inner: AsyncProcess) -> None:
        self._inner, self.id = inner, inner.id

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def last_seen(self) -> ProcessInfo | None:
        return self._inner.last_seen

    info = _blocking(AsyncProcess.info)
    output = _iterating(AsyncProcess.output)
    wait = _blocking(AsyncProcess.wait)
    write = _blocking(AsyncProcess.write)
    close_stdin = _blocking(AsyncProcess.close_stdin)
    resize = _blocking(AsyncProcess.resize)
    kill = _blocking(AsyncProcess.kill)
    detach = _blocking(AsyncProcess.detach)


class Watch:
    __doc__ = AsyncWatch.__doc__

    def __init__(self, inner: AsyncWatch) -> None:
        self._inner = inner

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> FileEvent:
        try:
            return drive(anext(self._inner))
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self) -> Self:
        return self

    __exit__ = _blocking(AsyncWatch.__aexit__)
    close = _blocking(AsyncWatch.close)


class PortLink:
    __doc__ = AsyncPortLink.__doc__

    def __init__(self, inner: AsyncPortLink) -> None:
        self._inner, self.host, self.port, self.url = inner, inner.host, inner.port, inner.url

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self

    __exit__ = _blocking(AsyncPortLink.__aexit__)
    wait = _blocking(AsyncPortLink.wait)
    close = _blocking(AsyncPortLink.close)


class Files:
    __doc__ = AsyncFiles.__doc__

    def __init__(self, inner: AsyncFiles) -> None:
        self._inner = inner

    read = _blocking(AsyncFiles.read)
    stream = _iterating(AsyncFiles.stream)
    write = _blocking(AsyncFiles.write)
    upload = _blocking(AsyncFiles.upload)
    download = _blocking(AsyncFiles.download)
    stat = _blocking(AsyncFiles.stat)
    exists = _blocking(AsyncFiles.exists)
    list = _blocking(AsyncFiles.list)
    readlink = _blocking(AsyncFiles.readlink)
    mkdir = _blocking(AsyncFiles.mkdir)
    rename = _blocking(AsyncFiles.rename)
    copy = _blocking(AsyncFiles.copy)
    remove = _blocking(AsyncFiles.remove)
    symlink = _blocking(AsyncFiles.symlink)
    chmod = _blocking(AsyncFiles.chmod)
    chown = _blocking(AsyncFiles.chown)
    truncate = _blocking(AsyncFiles.truncate)
    watch = _wrapping(AsyncFiles.watch, Watch)


class _OverBlockingSandbox(AsyncSandbox):
    _make_client = staticmethod(blocking_client)


class _OverBlockingPools(AsyncPools):
    _make_client = staticmethod(blocking_client)


class _OverBlockingSnapshot(AsyncSnapshot):
    _make_client = staticmethod(blocking_client)


class _OverBlockingImages(AsyncImages):
    _make_client = staticmethod(blocking_client)


class _OverBlockingSecrets(AsyncSecrets):
    _make_client = staticmethod(blocking_client)


class _OverBlockingVolumes(AsyncVolumes):
    _make_client = staticmethod(blocking_client)


def _sandboxes(made: list[AsyncSandbox]) -> list[Sandbox]:
    return [Sandbox(each) for each in made]


class Snapshot:
    __doc__ = AsyncSnapshot.__doc__

    def __init__(self, inner: AsyncSnapshot) -> None:
        self._inner, self.id, self.name = inner, inner.id, inner.name

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def last_seen(self) -> SnapshotInfo:
        return self._inner.last_seen

    @classmethod
    def get(cls, reference: str, **connection: Unpack[Connection]) -> Self:
        """See `AsyncSnapshot.get`."""
        return cls(drive(_OverBlockingSnapshot.get(reference, **connection)))

    @classmethod
    def list(
        cls,
        tags: Mapping[str, str] | None = None,
        *,
        sandbox: str | HasId | None = None,
        deleted: bool = False,
        **connection: Unpack[Connection],
    ) -> builtins.list[Self]:
        """See `AsyncSnapshot.list`."""
        found = drive(_OverBlockingSnapshot.list(tags, sandbox=sandbox, deleted=deleted, **connection))
        return [cls(each) for each in found]

    info = _blocking(AsyncSnapshot.info)
    fork = _wrapping(AsyncSnapshot.fork, _sandboxes)
    save_as_image = _blocking(AsyncSnapshot.save_as_image)
    delete = _blocking(AsyncSnapshot.delete)


class Sandbox:
    __doc__ = AsyncSandbox.__doc__

    def __init__(self, inner: AsyncSandbox) -> None:
        self._inner, self.id, self.name = inner, inner.id, inner.name
        self.files = Files(inner.files)

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def last_seen(self) -> SandboxInfo:
        return self._inner.last_seen

    @classmethod
    def create(cls, *, name: str | None = None, **options: Unpack[Options]) -> Self:
        """See `AsyncSandbox.create`."""
        return cls(drive(_OverBlockingSandbox.create(name=name, **options)))

    @classmethod
    def get_or_create(cls, name: str, **options: Unpack[Options]) -> Self:
        """See `AsyncSandbox.get_or_create`."""
        return cls(drive(_OverBlockingSandbox.get_or_create(name, **options)))

    @classmethod
    def get(cls, reference: str, **connection: Unpack[Connection]) -> Self:
        """See `AsyncSandbox.get`."""
        return cls(drive(_OverBlockingSandbox.get(reference, **connection)))

    @classmethod
    def list(
        cls, tags: Mapping[str, str] | None = None, *, destroyed: bool = False, **connection: Unpack[Connection]
    ) -> builtins.list[Self]:
        """See `AsyncSandbox.list`."""
        return [cls(each) for each in drive(_OverBlockingSandbox.list(tags, destroyed=destroyed, **connection))]

    def __enter__(self) -> Self:
        drive(self._inner.__aenter__())
        return self

    __exit__ = _blocking(AsyncSandbox.__aexit__)
    info = _blocking(AsyncSandbox.info)
    history = _blocking(AsyncSandbox.history)
    extend = _blocking(AsyncSandbox.extend)
    snapshot = _wrapping(AsyncSandbox.snapshot, Snapshot)
    fork = _wrapping(AsyncSandbox.fork, _sandboxes)
    restore = _blocking(AsyncSandbox.restore)
    pause = _blocking(AsyncSandbox.pause)
    resume = _blocking(AsyncSandbox.resume)
    set_network = _blocking(AsyncSandbox.set_network)
    set_secrets = _blocking(AsyncSandbox.set_secrets)
    mount = _blocking(AsyncSandbox.mount)
    unmount = _blocking(AsyncSandbox.unmount)
    preview = _blocking(AsyncSandbox.preview)
    forward = _wrapping(AsyncSandbox.forward, PortLink)
    tunnel = _wrapping(AsyncSandbox.tunnel, PortLink)
    destroy = _blocking(AsyncSandbox.destroy)
    run = _blocking(AsyncSandbox.run)
    start = _wrapping(AsyncSandbox.start, Process)
    process = _wrapping(AsyncSandbox.process, Process)
    processes = _blocking(AsyncSandbox.processes)
    run_code = _blocking(AsyncSandbox.run_code)
    stream_code = _iterating(AsyncSandbox.stream_code)
    contexts = _blocking(AsyncSandbox.contexts)
    remove_context = _blocking(AsyncSandbox.remove_context)


class Pools:
    __doc__ = AsyncPools.__doc__

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._inner = _OverBlockingPools(**connection)

    list = _blocking(AsyncPools.list)
    set = _blocking(AsyncPools.set)
    remove = _blocking(AsyncPools.remove)


class Images:
    __doc__ = AsyncImages.__doc__

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._inner = _OverBlockingImages(**connection)

    list = _blocking(AsyncImages.list)
    get = _blocking(AsyncImages.get)
    pull = _blocking(AsyncImages.pull)
    import_archive = _blocking(AsyncImages.import_archive)
    build = _blocking(AsyncImages.build)
    remove = _blocking(AsyncImages.remove)


class Secrets:
    __doc__ = AsyncSecrets.__doc__

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._inner = _OverBlockingSecrets(**connection)

    list = _blocking(AsyncSecrets.list)
    get = _blocking(AsyncSecrets.get)
    set = _blocking(AsyncSecrets.set)
    remove = _blocking(AsyncSecrets.remove)


class Volumes:
    __doc__ = AsyncVolumes.__doc__

    def __init__(self, **connection: Unpack[Connection]) -> None:
        self._inner = _OverBlockingVolumes(**connection)

    list = _blocking(AsyncVolumes.list)
    get = _blocking(AsyncVolumes.get)
    create = _blocking(AsyncVolumes.create)
    remove = _blocking(AsyncVolumes.remove)
