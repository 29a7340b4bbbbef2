"""The daemon of this machine's home."""

import os
import sys
from typing import NoReturn
lazy import subprocess

from ..home import Home
from ..models.errors import HostError, UnreachableError
from ..sdk.client import blocking_client
from ..sdk.endpoint import Endpoint
from .report import OWN_ERROR


def local_home() -> Home | None:
    """None if HUTCH_URL names another daemon."""
    if not Endpoint.find().socket:
        return None
    if os.geteuid():
        raise UnreachableError("Only root can use this machine's daemon. Use sudo, or set HUTCH_URL and HUTCH_TOKEN.")
    return Home.from_environment()


def ensure_daemon() -> None:
    """Starts the home's daemon if none runs and systemd is not about to, setting the host up first."""
    blocking_client(Endpoint.find()).on_waiting = _say_waiting
    if (home := local_home()) and not home.is_served() and not home.supervisor.exists():
        # The daemon must not hold this process's pipes, or whoever reads them would wait for ever.
        started = subprocess.run(_command("serve", "--detach"), stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        if started.returncode:
            os._exit(OWN_ERROR)  # It has said why.


def _say_waiting() -> None:
    # With carriage returns, as the terminal may be in raw mode.
    os.write(2, b"\r\nhutch: Waiting for the daemon. `hutch serve --detach` starts it.\r\n")


def become(*arguments: str) -> NoReturn:
    command = _command(*arguments)
    os.execv(command[0], command)


def _command(*arguments: str) -> list[str]:
    if sys.platform != "linux":
        raise HostError("The daemon runs on Linux. Set HUTCH_URL and HUTCH_TOKEN to reach one.")
    # -P, or a module in the current directory, which may be the untrusted project, would be imported as root.
    return [sys.executable, "-P", "-m", "hutch.daemon", *arguments]
