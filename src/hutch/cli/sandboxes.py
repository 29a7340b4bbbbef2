"""Commands that create, show and destroy sandboxes."""

import argparse
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from ..models.errors import HutchError
from ..models.records import Event, State, from_json
from ..sdk.blocking import Sandbox
from ..sdk.client import blocking_client
from ..sdk.drive import drive
from ..sdk.endpoint import Endpoint
from .arguments import Parser, creation_options, environment_of, tags_of
from .local_daemon import ensure_daemon
from .report import OWN_ERROR, print_json, print_record, print_table, printable, relative, tag_list, warn


def create(parser: Parser, words: list[str]) -> None:
    parser.add_creation()
    parser.add_environment()
    parser.add_argument("--reuse", action="store_true", help="if a sandbox with that --name is alive, print its id")
    parser.add_json()
    options = parser.parse_args(words)
    if options.reuse and not options.name:
        parser.error("--reuse needs --name")
    settings = creation_options(options)
    settings["env"] = environment_of(options)
    ensure_daemon()
    sandbox = (Sandbox.get_or_create if options.reuse else Sandbox.create)(name=options.name, **settings)
    print_json(sandbox.last_seen) if options.json else print(sandbox.id)


def ls(parser: Parser, words: list[str]) -> None:
    parser.add_tags("only those with this tag")
    parser.add_argument("-a", "--all", action="store_true", help="destroyed ones too")
    parser.add_argument("-q", "--quiet", action="store_true", help="only the ids")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    found = [sandbox.last_seen for sandbox in Sandbox.list(tags_of(options), destroyed=options.all)]
    if options.json:
        print_json(found)
    elif options.quiet:
        print_table([info.id] for info in found)
    else:
        rows = [
            (
                i.id,
                i.name,
                i.state,
                i.image,
                i.runtime,
                relative(i.created_at),
                relative(None if i.ended_at else i.expires_at),
                tag_list(i.tags),
            )
            for i in found
        ]
        print_table([("ID", "NAME", "STATE", "IMAGE", "RUNTIME", "CREATED", "EXPIRES", "TAGS"), *rows])


def inspect(parser: Parser, words: list[str]) -> None:
    parser.add_sandbox()
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    info = Sandbox.get(options.sandbox).last_seen
    if options.json:
        return print_json(info)
    print_record(info, "console")
    if info.console:
        print(f"\nconsole:\n{printable(info.console).rstrip()}")
    return None


def history(parser: Parser, words: list[str]) -> None:
    parser.add_sandbox(optional=True)
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    query = {"sandbox": options.sandbox, "limit": 1000}
    events = [
        from_json(Event, each) for each in drive(blocking_client(Endpoint.find()).pages("/events", "events", query))
    ]
    if options.json:
        print_json(events)
    else:
        rows = [(f"{e.occurred_at.astimezone():%F %T}", e.sandbox, e.type, e.message) for e in events]
        print_table([("TIME", "SANDBOX", "EVENT", "DETAIL"), *rows])


def extend(parser: Parser, words: list[str]) -> None:
    parser.add_sandbox()
    parser.add_argument("ttl", help="such as 30m, or `never` to remove the limit")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    info = Sandbox.get(options.sandbox).extend(None if options.ttl == "never" else options.ttl)
    print_json(info) if options.json else print(f"expires {relative(info.expires_at) or 'never'}")


def rm(parser: Parser, words: list[str]) -> int:
    parser.add_choice_of_sandboxes()
    parser.add_argument("-f", "--force", action="store_true", help="even if writes to a bucket would be lost")
    options = parser.parse_intermixed_args(words)
    return for_each_chosen(parser, options, lambda sandbox: sandbox.destroy(force=options.force))


def for_each_chosen(
    parser: Parser, options: argparse.Namespace, act: Callable[[Sandbox], object], only: State | None = None
) -> int:
    """Prints the ids of those that it succeeded for. --all and --tag choose `only` those in one state."""
    if [bool(options.sandboxes), options.all, bool(options.tag)].count(True) != 1:
        parser.error("give sandboxes, or --all, or --tag")
    ensure_daemon()

    def attempt(reference: str) -> str | None:
        try:
            act(sandbox := Sandbox.get(reference))
        except HutchError as error:
            warn(str(error))
            return None
        return sandbox.id

    references = options.sandboxes or [
        s.id for s in Sandbox.list(tags_of(options)) if only in (None, s.last_seen.state)
    ]
    with ThreadPoolExecutor(8) as threads:
        done = [id for id in threads.map(attempt, references) if id]
    print_json(done) if options.json else print_table([id] for id in done)
    return 0 if len(done) == len(references) else OWN_ERROR
