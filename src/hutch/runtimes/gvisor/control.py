"""Asks a gVisor for a checkpoint on its control socket, which saves the third of the time that starting runsc takes.

The protocol is runsc's own affair, so this is used only with the build that it has been tested against.
"""

import asyncio
import contextlib
import json
import os
import socket
from pathlib import Path

from ...models.errors import HostError

STATE = "checkpoint.img"
_FILES = (STATE, "pages_meta.img", "pages.img")
_CHECKPOINT = {
    "method": "containerManager.Checkpoint",
    "arg": {"metadata": {"compression": "none"}, "have_pages_file": True, "Resume": True},
}
_LONGEST_REPLY = 1 << 20


async def checkpoint(directory: Path, into: Path) -> None:
    with contextlib.ExitStack() as undo:
        control = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK))
        undo.callback(os.close, parent := os.open(directory, os.O_PATH))
        control.connect(f"/proc/self/fd/{parent}/runsc-{directory.name}.sock")
        files = [undo.enter_context((into / name).open("xb")).fileno() for name in _FILES]
        socket.send_fds(control, [json.dumps(_CHECKPOINT).encode()], files)
        reply = b""
        while len(reply) < _LONGEST_REPLY and (more := await asyncio.get_running_loop().sock_recv(control, 1 << 16)):
            with contextlib.suppress(ValueError):  # Nothing but its own syntax marks the end of a message.
                if (result := json.loads(reply := reply + more))["success"]:
                    return
                raise HostError(str(result["err"])[:500])
    raise HostError("gVisor did not answer")
