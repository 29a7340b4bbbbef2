"""Commands that pause, resume, fork and rewind sandboxes."""

import contextlib

from ..models.errors import ConflictError, NotFoundError
from ..sdk.blocking import Sandbox, Snapshot
from .arguments import Parser, environment_of, fork_options
from .local_daemon import ensure_daemon
from .report import print_json, print_table, warn
from .sandboxes import for_each_chosen


def pause(parser: Parser, words: list[str]) -> int:
    parser.add_choice_of_sandboxes()

    def pause_one(sandbox: Sandbox) -> None:
        if unflushed := sandbox.pause().unflushed:
            warn(f"Sandbox {sandbox.name or sandbox.id} holds writes until it is resumed: {', '.join(unflushed)}")

    return for_each_chosen(parser, parser.parse_intermixed_args(words), pause_one, only="running")


def resume(parser: Parser, words: list[str]) -> int:
    parser.add_choice_of_sandboxes()
    parser.add_argument("--ttl", metavar="DURATION", help="a new time to live")
    options = parser.parse_intermixed_args(words)
    return for_each_chosen(parser, options, lambda sandbox: sandbox.resume(options.ttl), only="paused")


def fork(parser: Parser, words: list[str]) -> None:
    parser.add_argument("source", help="a sandbox or a snapshot")
    parser.add_argument("-n", "--count", type=int, default=1, metavar="N", help="how many; default: 1")
    parser.add_forking()
    parser.add_environment()
    parser.add_json()
    options = parser.parse_args(words)
    settings = fork_options(options)
    settings["env"] = environment_of(options)
    ensure_daemon()
    forks = _sandbox_or_snapshot(options.source).fork(options.count, **settings)
    print_json([each.last_seen for each in forks]) if options.json else print_table([each.id] for each in forks)


def restore(parser: Parser, words: list[str]) -> None:
    parser.add_sandbox()
    parser.add_snapshot()
    parser.add_argument("--discard", action="store_true", help="do not save the state that it leaves")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    sandbox = Sandbox.get(options.sandbox)
    before = {each.id for each in Snapshot.list(sandbox=sandbox)}
    info = sandbox.restore(options.snapshot, discard=options.discard)
    if options.json:
        return print_json(info)
    for left in Snapshot.list(sandbox=sandbox):
        if left.id not in before and left.last_seen.taken_by == "restore":
            return warn(f"Restored. To undo this: hutch restore {sandbox.name or sandbox.id} {left.id}")
    return None


def _sandbox_or_snapshot(reference: str) -> Sandbox | Snapshot:
    found: list[Sandbox | Snapshot] = []
    for kind in (Snapshot, Sandbox):
        with contextlib.suppress(NotFoundError):
            found.append(kind.get(reference))
    if not found:
        raise NotFoundError(f"There is no sandbox or snapshot {reference!r}.")
    if len(found) > 1 and getattr(found[1].last_seen, "state", None) != "destroyed":
        raise ConflictError(f"{reference!r} is both snapshot {found[0].id} and sandbox {found[1].id}. Give the id.")
    return found[0]
