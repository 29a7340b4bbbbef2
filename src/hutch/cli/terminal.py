"""Connects the user's terminal to one in a sandbox."""

import contextlib
import os
import queue
import re
import select
import shutil
import signal
import termios
import tty
from collections.abc import Iterator

from ..models.errors import HutchError
from ..sdk.blocking import Process
from .relay import exit_code, in_background, read_input, warn_of_gap, write_all
from .report import OWN_ERROR, warn

_CTRL_P, _CTRL_Q = b"\x10", b"\x11"
_CHORD_SECONDS = 0.5
_REPLAY = 16 << 10
# Questions to the terminal. Replayed, their answers would be typed into the shell.
_QUERIES = re.compile(rb"\x1b\[[>=?]?[0-9;]*(?:[cn]|\$p)|\x1b\[>0?q|\x1b\][0-9;]+\?(?:\x07|\x1b\\)")
# Leaves the alternate screen, shows the cursor, and turns bracketed paste and mouse reports off.
_RESET = b"\x1b[?1047l\x1b[?25h\x1b[?2004l\x1b[?1000l\x1b[?1002l\x1b[?1006l\x1b[0m"


class _Detached(Exception):
    pass


def terminal_size() -> tuple[int, int]:
    with contextlib.suppress(OSError):
        columns, rows = os.get_terminal_size(0)
        if rows and columns:
            return rows, columns
    columns, rows = shutil.get_terminal_size()
    return rows, columns


def interact(process: Process, *, keyboard: bool = True, reattach: str | None = None, written: int = 0) -> int:
    """Until the process ends or, if there is a `reattach` command to offer, the user detaches.

    `written` is how much output there already is, of which the end is shown again.
    """
    # Threads and signal handlers report here, so that nothing keeps this thread from the user's wish to leave.
    news: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
    keys: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    gaps: list[int] = []

    def show_output() -> None:
        try:
            for chunk in process.output(max(written - _REPLAY, 0)):
                if chunk.missed and chunk.offset > written:
                    gaps.append(chunk.missed)
                write_all(1, _QUERIES.sub(b"", chunk.data) if chunk.offset < written else chunk.data)
            news.put(None)
        except (HutchError, OSError) as error:
            news.put(error)

    def resize(*_: object) -> None:
        in_background(lambda: process.resize(*terminal_size()))

    signal.signal(signal.SIGWINCH, resize)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: news.put(KeyboardInterrupt()))
    with _raw_mode() if keyboard and os.isatty(0) else contextlib.nullcontext():
        if written:
            resize()
        in_background(show_output)
        if keyboard:
            in_background(lambda: _read_keys(keys, news if reattach and os.isatty(0) else None))
            in_background(lambda: _send_keys(keys, process))
        outcome = news.get()
    if gaps:
        warn_of_gap(sum(gaps))
    if outcome is None:
        code = exit_code(process.last_seen)
        # On a screen the gap has long scrolled by, but output that was redirected is now wrong.
        return OWN_ERROR if gaps and not os.isatty(1) else code
    if os.isatty(1):
        write_all(1, _RESET + b"\n")
    if not isinstance(outcome, _Detached):
        raise outcome
    process.detach()
    warn(f"Detached. Go back with `{reattach}`.")
    return 0


@contextlib.contextmanager
def _raw_mode() -> Iterator[None]:
    settings = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(0, termios.TCSADRAIN, settings)


def _read_keys(keys: queue.SimpleQueue[bytes], on_detach: queue.SimpleQueue[BaseException | None] | None) -> None:
    """Puts an empty string last, at the end of piped input. A terminal that ends is no such thing."""
    piped, previous = not os.isatty(0), b""
    with contextlib.suppress(OSError):
        while data := read_input():
            # Ctrl-P is held back for a moment only, as shells use it too.
            if on_detach and data.endswith(_CTRL_P) and select.select([0], [], [], _CHORD_SECONDS)[0]:
                data += read_input()
            if on_detach and _CTRL_P + _CTRL_Q in previous[-1:] + data:
                return on_detach.put(_Detached())
            keys.put(previous := data)
    return keys.put(b"") if piped else None


def _send_keys(keys: queue.SimpleQueue[bytes], process: Process) -> None:
    while data := keys.get():
        process.write(data)
    process.close_stdin()
