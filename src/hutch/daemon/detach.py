"""Moves the daemon into the background."""

import os
from collections.abc import Callable

from ..home import Home
from ..host.programs import CLEAN_ENVIRONMENT
from ..operations.log_files import send_output_to

_READY = b"ready"


def detach(home: Home) -> Callable[[], None]:
    """Returns in a new process, with a function to call once it is serving. Until then the old process waits,
    and the new one's errors still reach the terminal."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        os._exit(0 if os.read(reader, len(_READY)) == _READY else 125)
    os.close(reader)
    os.setsid()
    os.chdir("/")
    os.environ.clear()
    os.environ.update(CLEAN_ENVIRONMENT)

    def ready() -> None:
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        send_output_to(home.log)
        with open(writer, "wb") as parent:
            parent.write(_READY)

    return ready
