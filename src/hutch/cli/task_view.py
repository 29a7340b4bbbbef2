"""Shows a task: its log as it comes, with a line of progress below that on a terminal."""

import codecs
import contextlib
import os
import re
import shutil
import sys
import threading
from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime

from ..models.errors import HutchError
from ..models.tasks import AttemptInfo, LogEntry, TaskInfo
from ..models.units import format_duration
from ..sdk.blocking_task import Task
from .report import printable, relative

_COLOUR = re.compile(r"(\x1b\[[0-9;]*m)")
_LONGEST_LINE = 1 << 16


def progress_of(attempt: AttemptInfo) -> list[str]:
    tokens = attempt.input_tokens + attempt.output_tokens
    parts = [
        attempt.turns and f"turn {attempt.turns}",
        tokens and f"{tokens:,} tokens",
        attempt.cost is not None and f"${attempt.cost:.2f}",
        attempt.tool,
        not attempt.ended_at and attempt.checkpoint_at and f"checkpoint {relative(attempt.checkpoint_at)}",
    ]
    return [str(part) for part in parts if part]


def duration_of(info: TaskInfo) -> str | None:
    if not info.started_at:
        return None
    seconds = max(((info.ended_at or datetime.now(UTC)) - info.started_at).total_seconds(), 0)
    return format_duration(round(seconds, 1 if info.ended_at else None))


def summary_of(info: TaskInfo) -> str:
    if len(info.attempts) > 1:
        states = [attempt.state for attempt in info.attempts]
        details = [f"{states.count(state)} {state}" for state in dict.fromkeys(states)]
    else:
        details = [part for attempt in info.attempts for part in progress_of(attempt)]
    return ", ".join(filter(None, [info.waiting and info.waiting.rstrip("."), *details]))


class Printer:
    """Output goes to a pipe as it is. On a terminal it keeps its colours and nothing else that could drive that.

    With `labelled`, each line says which attempt it is from.
    """

    def __init__(self, task: Task, labelled: bool, to_stderr: bool = False) -> None:
        self._task, self._labelled, self._stdout = task, labelled, 2 if to_stderr else 1
        self._lock, self._status = threading.Lock(), ""
        self._unfinished: defaultdict[tuple[int, int | None], bytes] = defaultdict(bytes)

    def show(self, entries: Iterable[LogEntry], live: bool) -> None:
        ended = threading.Event()
        if live:
            threading.Thread(target=self._keep_status, args=[ended], daemon=True).start()
        try:
            for entry in entries:
                self._show(entry)
        finally:
            ended.set()
            for (fd, attempt), rest in self._unfinished.items():
                self._write_lines(fd, attempt, [rest] if rest else [])
            with self._lock:
                self._set_status("")

    def _show(self, entry: LogEntry) -> None:
        if entry.stream == "event":
            if (entry.label, entry.text) == ("state", "running") and self._labelled:
                self._task.info()  # By now it has all its attempts.
            what = entry.text if entry.label in ("state", "attempt") else f"{entry.label}: {entry.text}"
            which = f"attempt {entry.attempt}: " if entry.attempt and self._is_labelled(entry.attempt) else ""
            return self._write(2, f"hutch: {which}{printable(what)}\n".encode())
        fd = 2 if entry.stream == "stderr" else self._stdout
        if not self._is_labelled(entry.attempt) and not os.isatty(fd):
            return self._write(fd, entry.data)
        *lines, rest = (self._unfinished[fd, entry.attempt] + entry.data).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            lines, rest = [*lines, rest], b""
        self._unfinished[fd, entry.attempt] = rest
        return self._write_lines(fd, entry.attempt, lines)

    def _is_labelled(self, attempt: int | None) -> bool:
        return self._labelled and (len(self._task.last_seen.attempts) > 1 or (attempt or 0) > 1)

    def _write_lines(self, fd: int, attempt: int | None, lines: list[bytes]) -> None:
        label = b"[%d] " % attempt if attempt and self._is_labelled(attempt) else b""
        self._write(fd, b"".join(label + (_tamed(line) if os.isatty(fd) else line) + b"\n" for line in lines))

    def _write(self, fd: int, data: bytes) -> None:
        with self._lock:
            status, stream = self._status, (sys.stdout if fd == 1 else sys.stderr).buffer
            self._set_status("")
            stream.write(data)
            stream.flush()
            self._set_status(status)

    def _set_status(self, status: str) -> None:
        if status or self._status:
            line = " ".join(printable(status).split())[: shutil.get_terminal_size().columns - 1]
            os.write(2, b"\r\x1b[K" + (f"\x1b[2m{line}\x1b[m".encode() if status else b""))
        self._status = status

    def _keep_status(self, ended: threading.Event) -> None:
        said = None
        while not ended.wait(0.5):
            with contextlib.suppress(HutchError):
                info = self._task.info()
                if os.isatty(2):
                    with self._lock:
                        parts = [] if ended.is_set() else [info.state, duration_of(info), summary_of(info)]
                        self._set_status(", ".join(filter(None, parts)))
                elif info.waiting and (why := re.sub(r"\d", "", info.waiting)) != said:
                    said = why
                    self._write(2, f"hutch: waiting: {printable(info.waiting)}\n".encode())


def _tamed(line: bytes) -> bytes:
    """Of a line that a progress bar has redrawn, the last state."""
    parts = _COLOUR.split(codecs.decode(line.rstrip(b"\r").rpartition(b"\r")[2], errors="replace"))
    shown = "".join(part if number % 2 else printable(part) for number, part in enumerate(parts))
    return (shown + "\x1b[m" * (len(parts) > 1)).encode()
