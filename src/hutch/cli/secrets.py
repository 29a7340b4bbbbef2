"""`hutch secret`. A value is never an argument, which other users and the shell's history would see."""

import getpass
import os
import sys

from ..models.errors import InvalidError
from ..sdk.blocking import Sandbox, Secrets
from .arguments import Parser
from .local_daemon import ensure_daemon
from .reach import split_lists
from .report import for_each_named, print_json, print_table, relative

_LONGEST = 1 << 16


def secret(parser: Parser, words: list[str]) -> int | None:
    return parser.dispatch(words, set_, ls, attach, detach, rm)


def set_(parser: Parser, words: list[str]) -> None:
    """Add a secret, or give it a new value, from standard input"""
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    add("name", help="that of the variable which holds its placeholder")
    add("--host", action="append", metavar="NAME", help="where it may be sent: api.example.com or *.example.com")
    add("--header", action="append", metavar="NAME", help="a header that may carry it, besides the usual ones")
    source.add_argument("--from-file", metavar="FILE", help="read the value from a file")
    source.add_argument("--from-env", nargs="?", const="", metavar="VARIABLE", help="or from yours; default: NAME")
    parser.add_json()
    options, unknown = parser.parse_known_args(words)
    if unknown or "=" in options.name:  # Not repeated: it may be the value.
        parser.error("give the value on standard input, or with --from-file or --from-env, and check the options")
    value = _value(options.name, options.from_file, options.from_env)
    ensure_daemon()
    info = Secrets().set(
        options.name,
        value,
        hosts=options.host and split_lists(options.host),
        headers=options.header and split_lists(options.header),
    )
    print_json(info) if options.json else print(info.name)


def ls(parser: Parser, words: list[str]) -> None:
    """List secrets, without their values"""
    parser.add_json()
    options = parser.parse_args(words)
    ensure_daemon()
    found = Secrets().list()
    rows = [(s.name, ",".join(s.hosts), ",".join(s.headers) or None, relative(s.updated_at)) for s in found]
    print_json(found) if options.json else print_table([("NAME", "HOSTS", "HEADERS", "SET"), *rows])


def attach(parser: Parser, words: list[str]) -> None:
    """Let a sandbox use secrets"""
    sandbox, names = _sandbox_and_names(parser, words)
    sandbox.set_secrets([*sandbox.last_seen.secrets, *names])


def detach(parser: Parser, words: list[str]) -> None:
    """Take secrets away from a sandbox"""
    sandbox, names = _sandbox_and_names(parser, words)
    if absent := [name for name in names if name not in sandbox.last_seen.secrets]:
        raise InvalidError(f"The sandbox has no secret {absent[0]!r}.")
    sandbox.set_secrets([name for name in sandbox.last_seen.secrets if name not in names])


def rm(parser: Parser, words: list[str]) -> int:
    """Remove secrets, which stop working at once"""
    parser.add_argument("names", nargs="+", metavar="NAME")
    options = parser.parse_args(words)
    ensure_daemon()
    return for_each_named(options.names, Secrets().remove)


def _sandbox_and_names(parser: Parser, words: list[str]) -> tuple[Sandbox, list[str]]:
    parser.add_sandbox()
    parser.add_argument("names", nargs="+", metavar="NAME")
    options = parser.parse_args(words)
    ensure_daemon()
    return Sandbox.get(options.sandbox), options.names


def _value(name: str, file: str | None, variable: str | None) -> str:
    if variable is not None:
        if not (value := os.environ.get(variable or name)):
            raise InvalidError("That variable is not set here. Give its name, not its value; sudo needs -E to keep it.")
        return value
    if not file and sys.stdin.isatty():
        return getpass.getpass(f"Value of {name}: ")
    with open(file or 0, "rb") as source:
        data = source.read(_LONGEST)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidError(f"{file or 'The input'} is not in UTF-8; save it again in that encoding.") from None
