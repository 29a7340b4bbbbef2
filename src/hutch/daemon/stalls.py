"""A daemon whose loop has stopped turning is replaced by a new one, in the same process."""

import asyncio
import contextlib
import faulthandler
import os
import sys
import threading
import time

from ..home import Home, cache_directory
from ..host.config import Config
from ..telemetry.logs import log

_LOOKS = 4
# Now, since a detached daemon clears its environment.
_CACHE = cache_directory()


def restart_on_a_stall(home: Home, config: Config) -> None:
    loop, limit, turned = asyncio.get_running_loop(), config.server.stall_limit, threading.Event()
    settings = {"HUTCH_HOME": str(home.path), "HUTCH_CACHE": str(_CACHE)}
    settings |= {} if config.server.port is None else {"HUTCH_PORT": str(config.server.port)}

    def watch() -> None:
        missed = 0
        # Looks are counted rather than time, or a host that had been suspended would seem to have stalled.
        while missed < _LOOKS:
            turned.clear()
            try:
                loop.call_soon_threadsafe(turned.set)
            except RuntimeError:  # It has closed.
                return
            time.sleep(limit / _LOOKS)
            missed = 0 if turned.is_set() else missed + 1
        with contextlib.suppress(OSError):
            log.error("the daemon has stalled, and starts again")
            faulthandler.dump_traceback()
        os.execve(sys.executable, [sys.executable, "-P", "-m", "hutch.daemon", "serve"], os.environ | settings)

    threading.Thread(target=watch, name="stalls", daemon=True).start()
