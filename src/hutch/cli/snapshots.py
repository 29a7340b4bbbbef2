"""`hutch snapshot`."""

from ..models.errors import HutchError
from ..models.units import format_size
from ..sdk.blocking import Sandbox, Snapshot
from .arguments import Parser, tags_of
from .images import report_image, show_progress
from .lineage import draw_lineage
from .local_daemon import ensure_daemon
from .report import OWN_ERROR, print_json, print_record, print_table, relative, tag_list, warn


def snapshot(parser: Parser, words: list[str]) -> int | None:
    return parser.dispatch(words, create, ls, tree, inspect, save, rm)


def create(parser: Parser, words: list[str]) -> None:
    """Save a sandbox's memory, processes and files, and print the snapshot's id"""
    parser.add_sandbox()
    parser.add_argument("--name", help="a name to use in place of the id")
    parser.add_argument("--replace", action="store_true", help="take the name from a snapshot that has it")
    parser.add_tags("a tag to find it by")
    parser.add_argument("--ttl", metavar="DURATION", help="delete it after this long")
    parser.add_argument("--files-only", action="store_true", help="leave out memory and processes")
    parser.add_json()
    options = parser.parse_args(words)
    tags = tags_of(options)
    ensure_daemon()
    made = Sandbox.get(options.sandbox).snapshot(
        options.name, tags=tags, ttl=options.ttl, files_only=options.files_only, replace=options.replace
    )
    print_json(made.last_seen) if options.json else print(made.id)


def ls(parser: Parser, words: list[str]) -> None:
    """List snapshots, or those in a sandbox's history"""
    parser.add_sandbox(optional=True)
    parser.add_tags("only those with this tag")
    parser.add_argument("-q", "--quiet", action="store_true", help="only the ids")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    found = [each.last_seen for each in Snapshot.list(tags_of(options), sandbox=options.sandbox)]
    if options.json:
        return print_json(found)
    if options.quiet:
        return print_table([info.id] for info in found)
    rows = [
        (
            *(i.id, i.name, "files" if i.files_only else "undo" if i.taken_by == "restore" else "memory", i.sandbox),
            *(format_size(i.size), relative(i.created_at), relative(i.expires_at), tag_list(i.tags)),
        )
        for i in found
    ]
    return print_table([("ID", "NAME", "KIND", "SANDBOX", "SIZE", "CREATED", "EXPIRES", "TAGS"), *rows])


def tree(parser: Parser, words: list[str]) -> None:
    """Draw how snapshots and sandboxes descend from each other"""
    parser.add_sandbox(optional=True)
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    snapshots = [each.last_seen for each in Snapshot.list(sandbox=options.sandbox, deleted=True)]
    ids = {info.id for info in snapshots}
    sandboxes = [each.last_seen for each in Sandbox.list() if each.last_seen.head in ids]
    if options.json:
        return print_json({"snapshots": snapshots, "sandboxes": sandboxes})
    for line in draw_lineage(snapshots[::-1], sandboxes[::-1]):
        print(line)
    return None


def inspect(parser: Parser, words: list[str]) -> None:
    """Show one snapshot"""
    parser.add_snapshot()
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    info = Snapshot.get(options.snapshot).last_seen
    print_json(info) if options.json else print_record(info)


def save(parser: Parser, words: list[str]) -> None:
    """Make an image of a snapshot's files"""
    parser.add_snapshot()
    parser.add_argument("image", help="the image's name")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    report_image(Snapshot.get(options.snapshot).save_as_image(options.image, progress=show_progress), options.json)


def rm(parser: Parser, words: list[str]) -> int:
    """Delete snapshots"""
    parser.add_argument("snapshots", nargs="*", metavar="SNAPSHOT")
    parser.add_argument("-a", "--all", action="store_true", help="every snapshot")
    parser.add_tags("every snapshot with this tag")
    parser.add_json()
    options = parser.parse_intermixed_args(words)
    if [bool(options.snapshots), options.all, bool(options.tag)].count(True) != 1:
        parser.error("give snapshots, or --all, or --tag")
    ensure_daemon()
    deleted, references = [], options.snapshots or [each.id for each in Snapshot.list(tags_of(options))]
    for reference in references:
        try:
            (found := Snapshot.get(reference)).delete()
            deleted.append(found.id)
        except HutchError as error:
            warn(str(error))
    print_json(deleted) if options.json else print_table([id] for id in deleted)
    return 0 if len(deleted) == len(references) else OWN_ERROR
