"""Asks a gVisor for a checkpoint on its control socket, which saves the third of the time that starting runsc takes.

The protocol is runsc's own affair, so this is used only with the build that it has been tested against.
"""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from pathlib import Path

from ...models.errors import HostError

STATE = "checkpoint.img"
_FILES = (STATE, "pages_meta.img", "pages.img")
_CHECKPOINT = {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True}
_LONGEST_REPLY = 1 << 20
_SECONDS = 30
# Present from before a pause until after its resume, for a daemon that follows one that died in between.
_PAUSED = "paused"


async def checkpoint(directory: Path, into: Path) -> None:
    with contextlib.ExitStack() as undo:
        files = [undo.enter_context((into / name).open("xb")).fileno() for name in _FILES]
        await _call(directory, "Checkpoint", _CHECKPOINT, files)


@contextlib.asynccontextmanager
async def paused(directory: Path) -> AsyncIterator[None]:
    """The guest's processes stand still, and its network stack goes on."""
    (directory / _PAUSED).touch()
    asked = asyncio.Event()
    try:
        await _call(directory, "Pause", sent=asked.set)
        yield
    finally:
        await end_pause(directory, resume=asked.is_set())


def may_be_paused(directory: Path) -> bool:
    return (directory / _PAUSED).exists()


async def end_pause(directory: Path, resume: bool) -> None:
    """gVisor crashes if it is resumed twice, so the marker goes as soon as it has been told."""
    forget = partial((directory / _PAUSED).unlink, missing_ok=True)
    if not resume:
        return forget()
    with contextlib.suppress(OSError, HostError):  # It has died, or will take this when it has finished saving.
        await asyncio.wait_for(_call(directory, "Resume", sent=forget), _SECONDS)
    return None


async def _call(
    directory: Path,
    method: str,
    argument: object = None,
    files: Sequence[int] = (),
    sent: Callable[[], object] = lambda: None,
) -> None:
    with contextlib.ExitStack() as undo:
        control = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        undo.callback(os.close, parent := os.open(directory, os.O_PATH))
        control.connect(f"/proc/self/fd/{parent}/runsc-{directory.name}.sock")
        request = json.dumps({"method": f"containerManager.{method}", "arg": argument or {}}).encode()
        socket.send_fds(control, [request], files) if files else control.send(request)
        sent()
        reply = b""
        while len(reply) < _LONGEST_REPLY and (more := await asyncio.get_running_loop().sock_recv(control, 1 << 16)):
            with contextlib.suppress(ValueError):  # Nothing but its own syntax marks the end of a message.
                if (result := json.loads(reply := reply + more))["success"]:
                    return
                raise HostError(str(result["err"])[:500])
    raise HostError("gVisor did not answer")
