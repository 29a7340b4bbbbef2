"""`hutch volume`."""

from ..models.units import format_size
from ..sdk.blocking import Volumes
from .arguments import Parser
from .local_daemon import ensure_daemon
from .report import for_each_named, print_json, print_record, print_table, relative


def volume(parser: Parser, words: list[str]) -> int | None:
    return parser.dispatch(words, create, ls, inspect, rm)


def create(parser: Parser, words: list[str]) -> None:
    """Make an empty volume"""
    parser.add_argument("name")
    parser.add_argument("--size", default="1G", help="set aside on the host's disk at once; default: 1G")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    info = Volumes().create(options.name, options.size)
    print_json(info) if options.json else print(info.name)


def ls(parser: Parser, words: list[str]) -> None:
    """List volumes"""
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    found = Volumes().list()
    rows = [(v.name, format_size(v.size), relative(v.created_at), v.writer, len(v.readers)) for v in found]
    print_json(found) if options.json else print_table([("NAME", "SIZE", "CREATED", "WRITER", "READERS"), *rows])


def inspect(parser: Parser, words: list[str]) -> None:
    """Show one volume"""
    parser.add_argument("name")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    info = Volumes().get(options.name)
    print_json(info) if options.json else print_record(info)


def rm(parser: Parser, words: list[str]) -> int:
    """Delete volumes, with their files"""
    parser.add_argument("names", nargs="+", metavar="NAME")
    options = parser.parse_args(words)
    ensure_daemon()
    return for_each_named(options.names, Volumes().remove)
