"""Events on their way to the daemon. They wait here while none runs, and a guest cannot flood them."""

import asyncio
import time
from collections import deque
from itertools import count

MAX_PER_MINUTE = 100
_KEPT = 50_000
Entry = tuple[int, float, str, str, str]  # number, time, sandbox, type, message


class Journal:
    def __init__(self) -> None:
        self.unseen: deque[Entry] = deque(maxlen=_KEPT)
        self.news = asyncio.Event()
        self._numbers = count(1)
        # For each sandbox, how often each event has come again in its current minute. None counts all the rest.
        self._repeats: dict[str, dict[tuple[str, str] | None, int]] = {}

    def add(self, sandbox: str, type: str, message: str) -> None:
        if sandbox not in self._repeats:
            asyncio.get_running_loop().call_later(60, self.sum_up, sandbox)
        repeats, event = self._repeats.setdefault(sandbox, {}), (type, message[:500])
        if event in repeats:
            repeats[event] += 1
        elif len(repeats) >= MAX_PER_MINUTE:
            repeats[None] = repeats.get(None, 0) + 1
        else:
            repeats[event] = 0
            self._append(sandbox, *event)

    def sum_up(self, sandbox: str) -> None:
        for event, times in self._repeats.pop(sandbox, {}).items():
            if times and event:
                self._append(sandbox, event[0], f"{event[1]} ({times} more within a minute)")
            elif times:
                self._append(sandbox, "refused", f"{times} others within a minute, too many to list")

    def seen(self, number: int) -> None:
        while self.unseen and self.unseen[0][0] <= number:
            self.unseen.popleft()

    def _append(self, sandbox: str, type: str, message: str) -> None:
        self.unseen.append((next(self._numbers), time.time(), sandbox, type, message))
        self.news.set()
