"""A process in a sandbox."""

import json
import math
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from ..guest.framing import BEAT_SECONDS, CHUNK, Kind
from ..models.errors import WaitTimeoutError
from ..models.records import ProcessInfo, from_json
from ..models.units import parse_duration, parse_size
from .client import PASSING, PATIENCE_SECONDS, Retries, as_bytes, new_id, segment
from .output import MAX_OUTPUT, Chunk, Collector, Cursor, Result
from .visit import Timeline, Visit

# A terminal outwaits a daemon's restart for longer: its user can always leave.
_TERMINAL_PATIENCE_SECONDS = 86400.0
_STALL_SECONDS = 0.1


class AsyncProcess:
    """Belongs to the sandbox, not to this client: it runs on if the client or the daemon goes."""

    def __init__(self, timeline: Timeline, sandbox_path: str, id: str, viewer: str | None = None) -> None:
        self.id = id
        self._timeline, self._sandbox_path, self._viewer = timeline, sandbox_path, viewer
        self._path = f"{sandbox_path}/processes/{segment(id)}"
        self._patience = _TERMINAL_PATIENCE_SECONDS if viewer else PATIENCE_SECONDS
        self.last_seen: ProcessInfo | None = None
        # The one that its offsets, and its terminal if this client holds that, belong to.
        self._generation = timeline.generation

    def __repr__(self) -> str:
        return f"<Process {self.id}>"

    async def info(self) -> ProcessInfo:
        return await self._describe(self._visit(), 0)

    def output(self, offset: int = 0, *, follow: bool = True) -> AsyncGenerator[Chunk]:
        """Chunks from `offset` until the process ends or, without `follow`, until those there are now."""
        return self._output(self._visit(cursor=offset != 0), offset, follow, None)

    async def wait(self, timeout: float | str | None = None, *, max_output: int | str = MAX_OUTPUT) -> Result:
        """Raises WaitTimeoutError after `timeout`, and leaves the process running."""
        visit = self._visit()
        if timeout is not None:
            visit.deadline = deadline = time.monotonic() + parse_duration(timeout)
            while (await self._describe(visit, deadline - time.monotonic())).exit_code is None:
                if time.monotonic() >= deadline:
                    raise WaitTimeoutError(f"Process {self.id} is still running.")
            visit.deadline = math.inf
        return await self._collect(visit, parse_size(max_output), None)

    async def write(self, data: bytes | str) -> bool:
        """Waits until the process has taken it all. Returns False if it has ended or closed its input first."""
        return await self._write(self._visit(), as_bytes(data, "data"), close=False)

    async def close_stdin(self) -> None:
        """On a terminal, this types Ctrl-D."""
        await self._write(self._visit(), b"", close=True)

    async def resize(self, rows: int, columns: int) -> None:
        await self._visit().call("PUT", f"{self._path}/size", {"rows": rows, "columns": columns})

    async def kill(self, signal: int | str = "KILL") -> None:
        """Signals the process and all its descendants. After SIGKILL, returns once they have gone."""
        await self._visit().call(
            "POST", f"{self._path}/signal", {"id": new_id(), "signal": getattr(signal, "name", signal)}
        )

    async def detach(self) -> None:
        """Lets go of a terminal that was started or found with `attach=True`, and leaves it running."""
        if viewer := self._viewer:
            self._viewer = None
            await self._visit().call("DELETE", f"{self._path}/viewers/{viewer}")

    def _visit(self, cursor: bool = False) -> Visit:
        """Holding a terminal is one long call."""
        visit = self._timeline.visit(self._generation if cursor or self._viewer else None)
        visit.waits_out_pauses, visit.subject_since = bool(self._viewer), self._generation
        return visit

    async def _describe(self, visit: Visit, wait: float) -> ProcessInfo:
        query = {"wait": min(max(wait, 0), BEAT_SECONDS)}
        self.last_seen = from_json(ProcessInfo, await visit.call("GET", self._path, query=query))
        return self.last_seen

    async def _write(self, visit: Visit, data: bytes, close: bool) -> bool:
        query = {"writer": new_id(), "offset": 0, "close": False}
        offset = 0
        while True:
            query |= {"offset": offset, "close": close and offset + CHUNK >= len(data)}
            piece = data[offset : offset + CHUNK]
            position = await visit.call("POST", f"{self._path}/stdin", piece, query=query, patience=self._patience)
            stalled, offset = position["offset"] == offset, int(position["offset"])
            if position["closed"] or offset >= len(data):
                return offset >= len(data)
            if stalled:
                await visit.transport.sleep(_STALL_SECONDS)

    async def _collect(self, visit: Visit, max_output: int, start: dict[str, object] | None) -> Result:
        collector = Collector(max_output)
        async with aclosing(self._output(visit, 0, True, start)) as chunks:
            async for chunk in chunks:
                collector.add(chunk)
        assert self.last_seen
        return collector.result(self.last_seen)

    async def _output(
        self, visit: Visit, offset: int, follow: bool, start: dict[str, object] | None
    ) -> AsyncGenerator[Chunk]:
        """With `start`, the same request also starts the process."""
        cursor = Cursor(offset)
        retries = Retries(visit, self._patience)
        while True:
            if start:
                frames = visit.frames("POST", f"{self._sandbox_path}/exec", start)
            else:
                query = {"offset": cursor.offset, "follow": follow, "viewer": self._viewer}
                frames = visit.frames("GET", f"{self._path}/output", query=query)
            try:
                async with aclosing(frames):
                    async for kind, payload in frames:
                        start, self._generation = None, visit.generation or 0
                        retries.reset()
                        if kind == Kind.RESULT:
                            self.last_seen = from_json(ProcessInfo, json.loads(payload))
                        elif kind != Kind.BEAT:
                            yield cursor.advance(kind, payload)
                return
            except PASSING as error:
                await retries.wait_or_raise(error)
