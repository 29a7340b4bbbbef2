"""Commands about the daemon and its host."""

import fcntl
import time

from ..home import Home
from ..models.errors import HostError
from ..models.records import Status, from_json
from ..models.units import format_size
from ..sdk.client import blocking_client
from ..sdk.drive import drive
from ..sdk.endpoint import Endpoint
from .arguments import Parser
from .local_daemon import become, ensure_daemon, local_home
from .report import print_fields, print_json, warn

_STOP_SECONDS = 120


def serve(parser: Parser, words: list[str]) -> None:
    parser.add_argument("-d", "--detach", action="store_true", help="go into the background once it is serving")
    become("serve", *(["--detach"] if parser.parse_args(words).detach else []))


def setup(parser: Parser, words: list[str]) -> None:
    parser.parse_args(words)
    become("setup")


def doctor(parser: Parser, words: list[str]) -> None:
    parser.add_json()
    become("doctor", *(["--json"] if parser.parse_args(words).json else []))


def status(parser: Parser, words: list[str]) -> None:
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    found = from_json(Status, drive(blocking_client(Endpoint.find()).call("GET", "/status")))
    if options.json:
        print_json(found)
    else:
        print_fields({name: format_size(v) if name.endswith("_available") else v for name, v in vars(found).items()})


def shutdown(parser: Parser, words: list[str]) -> None:
    parser.parse_args(words)
    if (home := local_home()) and not home.is_served():
        if not home.socket.exists():
            return warn("No daemon is running.")
        ensure_daemon()  # It crashed or was sent SIGTERM, and its pools are still there to be emptied.
    client = blocking_client(Endpoint.find())
    running = drive(client.call("GET", "/status"))["running"]
    drive(client.call("POST", "/shutdown"))
    if home:
        _wait_for_exit(home)
    if running:
        warn(f"Sandboxes still running: {running}. `hutch rm --all` destroys them.")
    return None


def _wait_for_exit(home: Home) -> None:
    deadline = time.monotonic() + _STOP_SECONDS
    with home.lock.open() as lock:
        while time.monotonic() < deadline:
            try:
                return fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                if home.socket.exists():  # Another daemon has already taken its place.
                    return None
                time.sleep(0.01)
    raise HostError(f"The daemon has not stopped after {_STOP_SECONDS} s. See {home.log}.")
