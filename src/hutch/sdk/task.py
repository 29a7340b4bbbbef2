"""A task."""

import binascii
import contextlib
import json
import math
import os
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, closing
from datetime import datetime
from functools import partial
from typing import Any, Self, Unpack
lazy import hashlib

from ..guest.framing import CHUNK
from ..guest.tree import ENTRY, FILE
from ..guest.tree.unpack import Unpacker
from ..models.errors import ConflictError, DamagedError, GuestError, NotFoundError, WaitTimeoutError
from ..models.records import from_json
from ..models.tasks import ABSOLUTE, PATCH, READABLE, Artifact, LogEntry, LogStream, TaskInfo, TaskState, task_from_json
from ..models.units import format_duration, parse_duration
from . import manifests
from .client import PASSING, STREAM_SECONDS, Client, Retries, new_id, segment
from .files import local_errors
from .handle import Connected, Connection, Duration, tag_query
from .output import unfinished_character
from .transport import Interrupted

_WAIT_SECONDS = 60


class AsyncTask(Connected):
    """It runs in the daemon, whatever becomes of this process. `attempt` defaults to the one that is its result."""

    def __init__(self, client: Client, fields: dict[str, Any]) -> None:
        self._client, self.id = client, self._see(fields).id
        self._path = f"/tasks/{self.id}"

    def __repr__(self) -> str:
        return f"<Task {self.id}>"

    @classmethod
    async def submit(cls, manifest: manifests.Source, **connection: Unpack[Connection]) -> Self:
        """From a dict, or the path of a YAML or JSON file. A local repository and verify's files are uploaded."""
        client = cls._connect(connection)
        return cls(client, await manifests.submit(client, manifest))

    @classmethod
    async def check(cls, manifest: manifests.Source, **connection: Unpack[Connection]) -> dict[str, Any]:
        """Raises as `submit` would, but submits nothing. Returns the manifest as the daemon reads it."""
        return await manifests.check(cls._connect(connection), manifest)

    @classmethod
    async def get(cls, reference: str, **connection: Unpack[Connection]) -> Self:
        """By id, by name (the newest), or by a unique id prefix of at least four characters."""
        client = cls._connect(connection)
        return cls(client, await client.call("GET", f"/tasks/{segment(reference)}"))

    @classmethod
    async def list(
        cls,
        labels: Mapping[str, str] | None = None,
        *,
        state: TaskState | Sequence[TaskState] = (),
        last: int | None = None,
        **connection: Unpack[Connection],
    ) -> Sequence[Self]:
        """Newest first: all, or the `last` few, up to 1000."""
        client = cls._connect(connection)
        query = {"label": tag_query(labels), "state": state, "limit": 1000}
        if last is not None:
            return [
                cls(client, each)
                for each in (await client.call("GET", "/tasks", query=query | {"limit": last}))["tasks"]
            ]
        return [cls(client, each) for each in await client.pages("/tasks", "tasks", query)]

    async def info(self) -> TaskInfo:
        return self._see(await self._client.call("GET", self._path))

    async def wait(self, timeout: Duration | None = None) -> TaskInfo:
        """Until it has ended, in whatever state. It goes on if this raises WaitTimeoutError."""
        seconds = math.inf if timeout is None else parse_duration(timeout)
        deadline = time.monotonic() + seconds

        async def ask(waits: list[float]) -> TaskInfo:
            """A second try does not wait, so that the daemon is seen to be back before it can go again."""
            return self._see(await self._client.send("GET", self._path, query={"wait": waits.pop() if waits else 0}))

        def left() -> float:
            return min(max(deadline - time.monotonic(), 0), _WAIT_SECONDS)

        while not (info := await self._client.persist(partial(ask, [left()]))).ended:
            if time.monotonic() >= deadline:
                raise WaitTimeoutError(f"Task {self.id} is still {info.state} after {format_duration(seconds)}.")
        return info

    async def logs(
        self,
        cursor: int = 0,
        *,
        follow: bool = True,
        streams: Sequence[LogStream] = READABLE,
        attempt: int | None = None,
        tail: int | None = None,
    ) -> AsyncGenerator[LogEntry]:
        """In order, to the task's end unless `follow` is off. It carries on through a restart of the daemon.

        With `tail`, it starts about so many bytes before the end.
        """
        retries, started = Retries(self._client), defaultdict[object, bytes](bytes)
        while True:
            try:
                query = {"cursor": cursor, "follow": follow, "stream": streams, "attempt": attempt, "tail": tail}
                async with aclosing(self._client.events(f"{self._path}/logs", query)) as events:
                    async for event in events:
                        retries.reset()
                        if event.get("event") == "end":
                            self._see(json.loads(event["data"]))
                            return
                        if "id" in event:
                            yield _entry(cursor := int(event["id"]), json.loads(event["data"]), started)
                raise Interrupted("the stream ended early")
            except PASSING as error:
                await retries.wait_or_raise(error)

    async def events(self) -> Sequence[LogEntry]:
        """What has happened to it so far. Each one's `label` is its type."""
        return [entry async for entry in self.logs(follow=False, streams=["event"])]

    async def cancel(self, reason: str | None = None) -> TaskInfo:
        """It ends once its results are collected. One that is `failed_preserved` gives up its sandbox."""
        return self._see(await self._client.call("POST", f"{self._path}/cancel", {"reason": reason}))

    async def retry(self, *, from_checkpoint: bool = False, id: str | None = None) -> Self:
        """A new task, from the same manifest and source."""
        request = {"id": id or new_id(), "from_checkpoint": from_checkpoint}
        return type(self)(self._client, await self._client.call("POST", f"{self._path}/retry", request))

    async def collect(self) -> TaskInfo:
        """For one whose results could not be collected: tries again, and waits for its end."""
        await self._client.call("POST", f"{self._path}/collect")
        return await self.wait()

    async def remove(self) -> None:
        """One that has ended, with its logs, its results and any sandbox that was kept. Works again."""
        with contextlib.suppress(NotFoundError):
            await self._client.call("DELETE", self._path)

    async def artifacts(self, *, attempt: int | None = None) -> Sequence[Artifact]:
        found = await self._client.call("GET", f"{self._path}/artifacts", query={"attempt": attempt})
        return [from_json(Artifact, each) for each in found["artifacts"]]

    async def artifact(self, path: str = PATCH, *, attempt: int | None = None) -> bytes:
        return b"".join([data async for data in self.stream_artifact(path, attempt=attempt)])

    async def stream_artifact(self, path: str, *, attempt: int | None = None) -> AsyncGenerator[bytes]:
        """It resumes when interrupted, and raises DamagedError at its end if the checksum is wrong."""
        digest, offset, retries, expected = hashlib.sha256(), 0, Retries(self._client), None
        while not expected or offset < expected.size:
            try:
                query = {"path": path, "attempt": attempt, "offset": offset}
                target = f"{self._path}/artifacts/content"
                with closing(await self._client.open("GET", target, None, query, {}, STREAM_SECONDS)) as reply:
                    expected = expected or from_json(Artifact, json.loads(reply.header("Hutch-Artifact") or ""))
                    while offset < expected.size:
                        if not (data := await reply.read(min(CHUNK, expected.size - offset))):
                            raise Interrupted("the stream ended early")
                        digest.update(data)
                        offset += len(data)
                        retries.reset()
                        yield data
                    await reply.read_all()
            except PASSING as error:
                await retries.wait_or_raise(error)
        if digest.hexdigest() != expected.sha256:
            raise DamagedError(f"{path} of task {self.id} does not have the checksum that it was collected with.")

    async def download(
        self, directory: str | os.PathLike[str], *, attempt: int | None = None, overwrite: bool = False
    ) -> Sequence[Artifact]:
        """Every artifact, each at its path below `directory`. No link that is already there is followed.

        Without `overwrite`, it stops at a file that is there with other content, unless that is an earlier patch.
        """
        found = await self.artifacts(attempt=attempt)
        with local_errors(GuestError):
            os.makedirs(directory, exist_ok=True)
        for each in found:
            name = ABSOLUTE * each.path.startswith("/") + each.path
            if not overwrite and name != PATCH and os.path.lexists(path := os.path.join(directory, name)):
                if await self._client.transport.offload(partial(_checksum, path)) == each.sha256:
                    continue
                advice = f"Choose another directory, or use `hutch task artifacts {self.id} -o DIR --force`."
                raise ConflictError(f"An artifact would replace {path}. {advice}")
            unpacker = Unpacker(name, "", within=os.fspath(directory))
            with closing(unpacker), local_errors(GuestError):
                held = ENTRY.pack(FILE, each.mode, time.time_ns(), each.size, 0)
                # The last piece is held back, so that a file with a wrong checksum never appears.
                async with aclosing(self.stream_artifact(each.path, attempt=attempt)) as pieces:
                    async for data in pieces:
                        await self._client.transport.offload(partial(unpacker.feed, held))
                        held = data
                await self._client.transport.offload(partial(unpacker.feed, held))
                unpacker.finish()
        return found

    def _see(self, fields: dict[str, Any]) -> TaskInfo:
        self.last_seen = task_from_json(fields)
        return self.last_seen


def _checksum(path: str) -> str | None:
    if not os.path.isfile(path):
        return None
    with local_errors(GuestError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _entry(cursor: int, fields: dict[str, Any], started: defaultdict[object, bytes]) -> LogEntry:
    data = fields["text"].encode() if "text" in fields else binascii.a2b_base64(fields["base64"])
    when = datetime.fromisoformat(fields["occurred_at"])
    before = started[writer := (fields["stream"], fields["attempt"], fields["label"])]
    started[writer] = unfinished_character(before, data)
    return LogEntry(cursor, when, *writer, data, before)
