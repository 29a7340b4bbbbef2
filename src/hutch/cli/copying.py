"""`hutch cp`, and the progress bar of any transfer."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator

lazy from rich import console, progress

from ..models.records import Transfer
from ..sdk.blocking import Sandbox
from ..sdk.files import Progress
from .arguments import Parser
from .local_daemon import ensure_daemon
from .report import print_json, printable, warn

_IN_SANDBOX = re.compile(r"([A-Za-z0-9][\w.-]*):(.*)", re.DOTALL)


def cp(parser: Parser, words: list[str]) -> None:
    parser.epilog = "As with cp, write DIR/. for a directory's contents. Write ./a:b for a local name with a colon."
    parser.add_argument("source", help="a local path, or SANDBOX:PATH")
    parser.add_argument("destination", help="the other of the two")
    parser.add_argument("-u", "--user", metavar="USER[:GROUP]", help="copy in as this user; default: root")
    parser.add_json()
    options = parser.parse_args(words)
    source, destination = _IN_SANDBOX.fullmatch(options.source), _IN_SANDBOX.fullmatch(options.destination)
    if not (remote := source or destination) or (source and destination):
        parser.error("exactly one of the two paths must be SANDBOX:PATH")
    if "-" in (options.source, options.destination):
        parser.error("for a pipe, use `hutch exec -i SANDBOX cat`")
    ensure_daemon()
    sandbox, path = Sandbox.get(remote[1]), remote[2] or "."
    if source:
        transfer = download(sandbox, path, local_landing(path, options.destination), None)
    else:
        path = _landing(options.source, path, sandbox.files.exists(path + "/"))
        transfer = upload(sandbox, options.source, path, options.user)
    if options.json:
        print_json(transfer)


def local_landing(source: str, destination: str) -> str:
    return _landing(source, destination, os.path.isdir(destination) and not os.path.islink(destination))


def _landing(source: str, destination: str, is_directory: bool) -> str:
    """The rules of `cp`: a source goes into a directory under its own name, unless it ends with `/.`."""
    if os.path.basename(source.rstrip("/")) in ("", ".", ".."):
        return os.path.join(destination, ".")
    return os.path.join(destination, "") if is_directory else destination


def upload(sandbox: Sandbox, local: str, path: str, user: str | None) -> Transfer:
    with _progress_bar(local) as progress:
        return _noting_skipped(sandbox.files.upload(local, path, user=user, progress=progress))


def download(sandbox: Sandbox, path: str, local: str, within: str | None) -> Transfer:
    with _progress_bar(path) as progress:
        return _noting_skipped(sandbox.files.download(path, local, within=within, progress=progress))


def _noting_skipped(transfer: Transfer) -> Transfer:
    if transfer.skipped:
        warn(f"Sockets, pipes and devices are not copied; left out: {transfer.skipped}.")
    return transfer


@contextlib.contextmanager
def _progress_bar(label: str) -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    name = progress.TextColumn("{task.description}", markup=False)
    columns = (name, progress.BarColumn(), progress.DownloadColumn(binary_units=True), progress.TransferSpeedColumn())
    with progress.Progress(*columns, console=console.Console(stderr=True), transient=True) as bar:
        task = bar.add_task(printable(os.path.basename(os.path.normpath(label))[:20]), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
