"""`hutch node` and `hutch backup`."""

import os
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import IO

from ..models.errors import ConflictError, InvalidError, UnreachableError, WaitTimeoutError
from ..models.units import format_size, parse_duration
from ..sdk.client import blocking_client
from ..sdk.drive import drive
from ..sdk.endpoint import Endpoint
from ..sdk.transport import Interrupted
from .arguments import Parser
from .calls import call
from .local_daemon import become, ensure_daemon
from .report import print_json, warn

_POLL_SECONDS = 0.25
# Volumes are copied before the first byte comes.
_QUIET_SECONDS = 86400


def node(parser: Parser, words: list[str]) -> int | None:
    return parser.dispatch(words, drain, undrain)


def drain(parser: Parser, words: list[str]) -> None:
    """Refuse new work, also after a restart, and let what is under way go on"""
    parser.add_argument("--wait", action="store_true", help="until the tasks that are at work have ended")
    parser.add_argument("--timeout", type=parse_duration, metavar="DURATION", help="stop waiting after this long")
    parser.add_json()
    options = parser.parse_args(words)
    left, deadline = call("PUT", "/drain"), time.monotonic() + (options.timeout or float("inf"))
    while (options.wait or options.timeout) and left["tasks"]:
        if time.monotonic() > deadline:
            raise WaitTimeoutError(f"It is drained, but tasks are still at work: {left['tasks']}.")
        time.sleep(_POLL_SECONDS)
        left = call("GET", "/drain")
    said = f"Drained. Tasks at work: {left['tasks']}. Sandboxes running: {left['sandboxes']}."
    print_json(left) if options.json else print(said)


def undrain(parser: Parser, words: list[str]) -> None:
    """Take new work again"""
    parser.parse_args(words)
    call("DELETE", "/drain")


def backup(parser: Parser, words: list[str]) -> int | None:
    return parser.dispatch(words, create, restore)


def create(parser: Parser, words: list[str]) -> None:
    """Write the home, keys and all, to a tar archive while the daemon runs"""
    parser.add_argument("file", help="or - for standard output")
    parser.add_argument("-f", "--force", action="store_true", help="replace a file that is there")
    options = parser.parse_args(words)
    if options.file == "-":
        return _receive(sys.stdout.buffer)
    if (path := Path(options.file)).is_dir() or not path.parent.is_dir():
        raise InvalidError(f"{path} is not a file in a directory that exists.")
    if path.exists() and not options.force:
        raise ConflictError(f"{path} is there already. Name another file, or give --force.")
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=f".{path.name}.", delete_on_close=False) as draft:
        _receive(draft)
        os.fsync(draft.fileno())
        os.rename(draft.name, path)
    return warn(f"Wrote {format_size(path.stat().st_size)} to {path}.")


def restore(parser: Parser, words: list[str]) -> None:
    """Make a new home, at HUTCH_HOME, from an archive"""
    parser.add_argument("file", help="or - for standard input; it may be compressed")
    if (file := parser.parse_args(words).file) != "-" and not Path(file).exists():
        raise InvalidError(f"There is no file {file}.")
    become("restore", f"--archive={'/dev/stdin' if file == '-' else file}")


def _receive(out: IO[bytes]) -> None:
    ensure_daemon()
    call("GET", "/status")  # It waits for a daemon that is starting.
    try:
        with closing(
            drive(blocking_client(Endpoint.find()).open("POST", "/backups", None, None, {}, _QUIET_SECONDS))
        ) as reply:
            while data := drive(reply.read_some()):
                out.write(data)
    except Interrupted as error:
        raise UnreachableError(f"The backup was cut short ({error}). Try again.") from None
    out.flush()
