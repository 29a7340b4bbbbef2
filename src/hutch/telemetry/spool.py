"""Entries that wait in a file, so that `kill -9` loses none, and are handed on in batches."""

import asyncio
import contextlib
import json
import os
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

from ..models.errors import UnavailableError
from .logs import log
from .metrics import SPOOL_DROPPED

Entry = dict[str, Any]
_MOST, _BATCH = 100_000, 2000
_GATHER_SECONDS, _LONGEST_RETRY_SECONDS = 1, 60


class Spool(ABC):
    """Each entry gets a `stamp`, higher than the last."""

    def __init__(self, path: Path) -> None:
        self._path, self._waiting = path, list[Entry]()
        self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        for line in path.read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # A full disk or a power cut has torn it.
                self._waiting.append(json.loads(line))
        self._stamp = max((entry["stamp"] for entry in self._waiting), default=0)
        self._news, self._delivering = asyncio.Event(), asyncio.Lock()

    def skip_to(self, stamp: int) -> None:
        self._waiting = [entry for entry in self._waiting if entry["stamp"] > stamp]
        self._stamp = max(self._stamp, stamp)

    def add(self, entry: Entry) -> None:
        if len(self._waiting) >= _MOST:
            return SPOOL_DROPPED.labels(self._path.name).inc()
        entry["stamp"] = self._stamp = self._stamp + 1
        self._waiting.append(entry)
        with contextlib.suppress(OSError):  # On a full disk it waits in memory alone.
            os.write(self._file, _line(entry))
        return self._news.set()

    async def deliver(self) -> None:
        """All that has been added so far. Raises UnavailableError if that has to wait."""
        await asyncio.shield(self._deliver())

    async def keep_delivering(self) -> None:
        pause = _GATHER_SECONDS
        while True:
            if not self._waiting:
                self._news.clear()
                await self._news.wait()
            await asyncio.sleep(pause)
            try:
                await self.deliver()
                pause = _GATHER_SECONDS
            except UnavailableError as error:
                log.warning("entries cannot be delivered, and wait", spool=self._path.name, error=str(error))
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    @abstractmethod
    async def _hand_on(self, entries: list[Entry]) -> None: ...

    async def _deliver(self) -> None:
        async with self._delivering:
            last, before = self._stamp, self._waiting[:1]
            try:
                while self._waiting and self._waiting[0]["stamp"] <= last:
                    await self._hand_on(batch := self._waiting[:_BATCH])
                    del self._waiting[: len(batch)]
            finally:
                if self._waiting[:1] != before:
                    self._rewrite()

    def _rewrite(self) -> None:
        with contextlib.suppress(OSError):
            if not self._waiting:
                return os.ftruncate(self._file, 0)
            (draft := self._path.with_suffix(".new")).touch(0o600)
            draft.write_bytes(b"".join(map(_line, self._waiting)))
            draft.rename(self._path)
            os.dup2(file := os.open(self._path, os.O_WRONLY | os.O_APPEND), self._file, inheritable=False)
            os.close(file)
        return None


def _line(entry: Entry) -> bytes:
    """The break comes first, so that a torn line does not spoil the next."""
    return b"\n" + json.dumps(entry).encode()
