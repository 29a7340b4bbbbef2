"""Commands about the daemon and its host."""

import fcntl
import time

from ..home import Home
from ..models.errors import HostError
from ..models.records import Collected, Status, from_json
from ..models.units import format_size
from ..sdk.client import blocking_client
from ..sdk.drive import drive
from ..sdk.endpoint import Endpoint
from .arguments import RUNTIMES, Parser
from .calls import call
from .local_daemon import become, ensure_daemon, local_home
from .report import print_json, print_record, print_table, warn

_STOP_SECONDS = 120


def serve(parser: Parser, words: list[str]) -> None:
    parser.add_argument("-d", "--detach", action="store_true", help="go into the background once it is serving")
    become("serve", *(["--detach"] if parser.parse_args(words).detach else []))


def setup(parser: Parser, words: list[str]) -> None:
    parser.add_argument("--runtime", choices=RUNTIMES, help="get this one ready instead of the default")
    runtime = parser.parse_args(words).runtime
    become("setup", *(["--runtime", runtime] if runtime else []))


def doctor(parser: Parser, words: list[str]) -> None:
    parser.add_json()
    become("doctor", *(["--json"] if parser.parse_args(words).json else []))


def status(parser: Parser, words: list[str]) -> None:
    parser.add_json()
    options = parser.parse_args(words)
    found = from_json(Status, call("GET", "/status"))
    print_json(found) if options.json else print_record(found)


def gc(parser: Parser, words: list[str]) -> None:
    parser.add_argument("-n", "--dry-run", action="store_true", help="only say what would go")
    parser.add_argument("-a", "--all", action="store_true", help="every cached build step and template too")
    older = "the logs and artifacts of tasks that ended at least this long ago too; their patches stay"
    parser.add_argument("--tasks-older-than", metavar="DURATION", help=older)
    parser.add_json()
    options = parser.parse_args(words)
    reply = call("POST", "/gc", {name: getattr(options, name) for name in ("dry_run", "all", "tasks_older_than")})
    found = [from_json(Collected, each) for each in reply["collected"]]
    if options.json:
        return print_json(found)
    print_table((each.kind, each.name, format_size(each.size)) for each in found)
    return print(f"{'Would free' if options.dry_run else 'Freed'} {format_size(sum(each.size for each in found))}.")


def shutdown(parser: Parser, words: list[str]) -> None:
    parser.add_argument("--keep-running", action="store_true", help="leave sandboxes running instead of pausing them")
    options = parser.parse_args(words)
    if (home := local_home()) and not home.is_served():
        if not home.socket.exists() and not any(home.machines.glob("*")):
            return warn("No daemon is running.")
        ensure_daemon()  # It crashed or left machines running, which only a daemon can pause or clear away.
    client = blocking_client(Endpoint.find())
    running = drive(client.call("GET", "/status"))["running"]
    drive(client.call("POST", "/shutdown", {"keep_running": options.keep_running}))
    if home:
        _wait_for_exit(home)
    if running:
        warn(f"Sandboxes {'still running' if options.keep_running else 'paused'}: {running}.")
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
