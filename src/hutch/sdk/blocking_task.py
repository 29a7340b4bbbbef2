"""`AsyncTask`, method for method, over the blocking transport."""

import builtins
from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from ..models.tasks import TaskInfo, TaskState
from .blocking import _blocking, _iterating
from .client import blocking_client
from .drive import drive
from .handle import Connection
from .manifests import Source
from .task import AsyncTask


class _OverBlocking(AsyncTask):
    _make_client = staticmethod(blocking_client)


class Task:
    __doc__ = AsyncTask.__doc__

    def __init__(self, inner: AsyncTask) -> None:
        self._inner, self.id = inner, inner.id

    def __repr__(self) -> str:
        return repr(self._inner)

    @property
    def last_seen(self) -> TaskInfo:
        return self._inner.last_seen

    @classmethod
    def submit(cls, manifest: Source, **connection: Unpack[Connection]) -> Self:
        """See `AsyncTask.submit`."""
        return cls(drive(_OverBlocking.submit(manifest, **connection)))

    @classmethod
    def check(cls, manifest: Source, **connection: Unpack[Connection]) -> dict[str, Any]:
        """See `AsyncTask.check`."""
        return drive(_OverBlocking.check(manifest, **connection))

    @classmethod
    def get(cls, reference: str, **connection: Unpack[Connection]) -> Self:
        """See `AsyncTask.get`."""
        return cls(drive(_OverBlocking.get(reference, **connection)))

    @classmethod
    def list(
        cls,
        labels: Mapping[str, str] | None = None,
        *,
        state: TaskState | Sequence[TaskState] = (),
        last: int | None = None,
        **connection: Unpack[Connection],
    ) -> builtins.list[Self]:
        """See `AsyncTask.list`."""
        return [cls(each) for each in drive(_OverBlocking.list(labels, state=state, last=last, **connection))]

    def retry(self, *, from_checkpoint: bool = False, id: str | None = None) -> Self:
        """See `AsyncTask.retry`."""
        return type(self)(drive(self._inner.retry(from_checkpoint=from_checkpoint, id=id)))

    info = _blocking(AsyncTask.info)
    wait = _blocking(AsyncTask.wait)
    logs = _iterating(AsyncTask.logs)
    events = _blocking(AsyncTask.events)
    cancel = _blocking(AsyncTask.cancel)
    collect = _blocking(AsyncTask.collect)
    remove = _blocking(AsyncTask.remove)
    artifacts = _blocking(AsyncTask.artifacts)
    artifact = _blocking(AsyncTask.artifact)
    stream_artifact = _iterating(AsyncTask.stream_artifact)
    download = _blocking(AsyncTask.download)
