"""Moves the daemon into the background."""

import os
import sys
from collections.abc import Callable

from ..home import Home
from ..host.programs import CLEAN_ENVIRONMENT

_READY = b"ready"
_ROTATE_AT = 64 << 20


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
        if home.log.exists() and home.log.stat().st_size > _ROTATE_AT:
            home.log.rename(home.log.with_suffix(".log.1"))
        sys.stderr.flush()
        with open(os.devnull) as nothing, home.log.open("a") as log:
            for source, target in ((nothing, 0), (log, 1), (log, 2)):
                os.dup2(source.fileno(), target)
        with open(writer, "wb") as parent:
            parent.write(_READY)

    return ready
