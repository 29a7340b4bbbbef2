"""`hutch image`."""

import os
import sys

from ..models.records import ImageInfo
from ..models.references import split_registry
from ..models.units import format_size
from ..sdk.blocking import Images
from ..sdk.build_context import read_text
from .arguments import Parser, assignments
from .docker_logins import docker_logins
from .local_daemon import ensure_daemon
from .reach import add_network_options, network_of
from .report import for_each_named, print_json, print_record, print_table, printable, relative


def image(parser: Parser, words: list[str]) -> int | None:
    return parser.dispatch(words, pull, import_, build, ls, inspect, rm)


def pull(parser: Parser, words: list[str]) -> None:
    """Get an image from a registry"""
    parser.epilog = "Without --username, the login that Docker has saved for the registry is used, if there is one."
    parser.add_argument("reference", help="such as python:3.13 or ghcr.io/acme/tools:2")
    parser.add_argument("--name", help="what to call it here; default: the same")
    parser.add_argument("-u", "--username")
    parser.add_argument("--password-stdin", action="store_true", help="read the password or token from standard input")
    parser.add_json()
    options = parser.parse_args(words)
    if bool(options.username) != options.password_stdin:
        parser.error("--username and --password-stdin go together")
    username: str | None
    password: str | None
    if options.username:
        username, password = options.username, os.fsdecode(sys.stdin.buffer.read()).rstrip("\r\n")
    else:
        registry = split_registry(options.reference)[0]
        username, password = docker_logins(lambda host: host == registry).get(registry, (None, None))
    ensure_daemon()
    made = Images().pull(
        options.reference, name=options.name, username=username, password=password, progress=show_progress
    )
    report_image(made, options.json)


def import_(parser: Parser, words: list[str]) -> None:
    """Read an image from an OCI archive or from the output of `docker save`"""
    parser.add_argument("archive", help="a file, or - for standard input")
    parser.add_argument("--name", help="default: the name in the archive")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    path = "/dev/stdin" if options.archive == "-" else options.archive
    report_image(Images().import_archive(path, name=options.name, progress=show_progress), options.json)


def build(parser: Parser, words: list[str]) -> None:
    """Build an image from a Dockerfile"""
    add = parser.add_argument
    add("context", nargs="?", default=".", help="the directory that COPY takes from; default: this one")
    add("-t", "--tag", "--name", dest="names", action="append", metavar="NAME", required=True, help="the image's name")
    add("-f", "--file", help="default: Dockerfile, in the context")
    add("--build-arg", action="append", default=[], metavar="NAME[=VALUE]", help="set an ARG, or pass your variable")
    add("--target", metavar="STAGE", help="default: the last")
    add("--no-cache", action="store_true", help="run every step again")
    add("--pull", action="store_true", help="pull each FROM again")
    add("-m", "--memory", metavar="SIZE", help="memory limit of a step")
    add("--disk", metavar="SIZE", help="disk limit of a step")
    add_network_options(parser)
    parser.add_json()
    options = parser.parse_args(words)
    if len(options.names) > 1:
        parser.error("give one name")
    file = "/dev/stdin" if options.file == "-" else options.file or os.path.join(options.context, "Dockerfile")
    dockerfile, args = read_text(file), assignments(options.build_arg)
    mentioned = " ".join([dockerfile, "docker.io", *args.values()])
    ensure_daemon()
    made = Images().build(
        options.names[0],
        options.context,
        dockerfile=dockerfile,
        file=file,
        args=args,
        target=options.target,
        cache=not options.no_cache,
        pull=options.pull,
        credentials=docker_logins(lambda host: host in mentioned),
        memory=options.memory,
        disk=options.disk,
        network=network_of(options),
        progress=show_progress,
    )
    report_image(made, options.json)


def ls(parser: Parser, words: list[str]) -> None:
    """List images"""
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    found = Images().list()
    rows = [(i.name, i.id, format_size(i.size), relative(i.created_at), i.source) for i in found]
    print_json(found) if options.json else print_table([("NAME", "ID", "SIZE", "CREATED", "SOURCE"), *rows])


def inspect(parser: Parser, words: list[str]) -> None:
    """Show one image"""
    parser.add_argument("name")
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    info = Images().get(options.name)
    print_json(info) if options.json else print_record(info)


def rm(parser: Parser, words: list[str]) -> int:
    """Remove images"""
    parser.add_argument("names", nargs="+", metavar="NAME")
    options = parser.parse_args(words)
    ensure_daemon()
    return for_each_named(options.names, Images().remove)


def show_progress(text: str) -> None:
    print(printable(text.replace("\r\n", "\n").replace("\r", "\n")), end="", file=sys.stderr, flush=True)


def report_image(info: ImageInfo, as_json: bool) -> None:
    print_json(info) if as_json else print(info.name)
