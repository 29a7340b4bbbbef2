"""Connects this process's own streams and signals to a process in a sandbox."""

import contextlib
import os
import select
import signal
import threading
from collections.abc import Callable, Iterable, Iterator

from ..guest.framing import CHUNK
from ..models.errors import HutchError
from ..models.records import ProcessInfo
from ..sdk.blocking import Process
from ..sdk.output import Chunk
from .report import OWN_ERROR, warn

TIMED_OUT = 124


def relay(process: Process, interactive: bool) -> int:
    """Returns the exit code for `hutch` itself."""
    if interactive:
        in_background(lambda: _send_input(process))
    try:
        with forwarding_signals(process):
            complete = print_output(process.output())
    except BrokenPipeError:
        process.kill(signal.SIGPIPE)
        raise
    code = exit_code(process.last_seen)
    return code if complete else OWN_ERROR


def print_output(chunks: Iterable[Chunk]) -> bool:
    """Returns False if there were gaps in it."""
    complete = True
    for chunk in chunks:
        if chunk.missed:
            warn_of_gap(chunk.missed)
            complete = False
        write_all(1 if chunk.stream == "stdout" else 2, chunk.data)
    return complete


def warn_of_gap(size: int) -> None:
    warn(f"{size} bytes of output are missing: the sandbox had no room to keep them until they were read.")


def exit_code(info: ProcessInfo | None) -> int:
    assert info and info.exit_code is not None
    if info.oom_killed:
        warn("A process was killed because the sandbox reached its memory limit. Raise it with --memory.")
    if info.timed_out:
        warn("The command timed out and was killed.")
        return TIMED_OUT
    return info.exit_code if 0 <= info.exit_code <= 255 else OWN_ERROR


def write_all(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        try:
            rest = rest[os.write(fd, rest) :]
        except BlockingIOError:
            select.select([], [fd], [])


def read_input() -> bytes:
    select.select([0], [], [])
    return os.read(0, CHUNK)


def in_background(work: Callable[[], object]) -> None:
    def quietly() -> None:
        with contextlib.suppress(HutchError):  # Reading the output meets the same trouble, and reports it.
            work()

    threading.Thread(target=quietly, daemon=True).start()


@contextlib.contextmanager
def forwarding_signals(process: Process) -> Iterator[None]:
    """The first signal goes to the command. A second one ends this client."""
    forwarded = False

    def forward(number: int, _: object) -> None:
        nonlocal forwarded
        if forwarded:
            raise KeyboardInterrupt
        forwarded = True
        in_background(lambda: process.kill(signal.Signals(number)))

    # One that is ignored, as under nohup, stays ignored.
    wanted = [n for n in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, forward) for number in wanted}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _send_input(process: Process) -> None:
    with contextlib.suppress(OSError):
        while (data := read_input()) and process.write(data):
            pass
    process.close_stdin()
