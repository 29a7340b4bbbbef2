"""Options that several commands share."""

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, cast

from ..models.errors import InvalidError
from ..sdk.sandbox import ForkOptions, Options
from .reach import add_network_options, add_storage_options, mounts_of, network_of, volumes_of
lazy from .env_file import read_env_file

RUNTIMES = ("gvisor", "firecracker", "qemu")


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str) -> None:
        super().__init__(prog, description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise InvalidError(f"{message}. See `{self.prog} --help`.")

    def dispatch(self, words: list[str], *actions: Callable[[Parser, list[str]], int | None]) -> int | None:
        """Each action is called by its function's name, and described by its docstring."""
        named = {action.__name__.rstrip("_"): action for action in actions}
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self.epilog = "\n".join(f"  {name:<10}{action.__doc__}" for name, action in named.items())
        self.add_argument("action", choices=named)
        name = self.parse_args(words[:1]).action
        return named[name](Parser(f"{self.prog} {name}", f"{named[name].__doc__}."), words[1:])

    def add_json(self) -> None:
        self.add_argument("--json", action="store_true", help="print JSON")

    def add_sandbox(self, optional: bool = False) -> None:
        self.add_argument("sandbox", nargs="?" if optional else None, help="its name, id or the start of its id")

    def add_snapshot(self) -> None:
        self.add_argument("snapshot", help="its name, id or the start of its id")

    def add_choice_of_sandboxes(self) -> None:
        self.add_argument("sandboxes", nargs="*", metavar="SANDBOX")
        self.add_argument("-a", "--all", action="store_true", help="every sandbox")
        self.add_tags("every sandbox with this tag")
        self.add_json()

    def add_tags(self, help: str) -> None:
        self.add_argument("--tag", action="append", default=[], metavar="KEY=VALUE", help=help)

    def add_environment(self) -> None:
        add = self.add_argument
        add("-e", "--env", action="append", default=[], metavar="NAME[=VALUE]", help="set a variable, or pass yours")
        add("--env-file", action="append", default=[], metavar="FILE", help="read NAME=VALUE lines")

    def add_creation(self) -> None:
        add = self.add_argument
        add("--name", help="a name to use in place of the id")
        add("--image", help="default: base")
        add("--snapshot", help="start from this instead of an image")
        add("--runtime", choices=RUNTIMES, help="default: gvisor, unless hutch.toml names another")
        self.add_forking()
        add_storage_options(self)

    def add_forking(self) -> None:
        add = self.add_argument
        self.add_tags("a tag to find it by")
        add("--cpus", type=float, metavar="N", help="CPU limit, in cores")
        add("-m", "--memory", metavar="SIZE", help="memory limit, such as 512M")
        add("--disk", metavar="SIZE", help="disk limit, such as 20G")
        add("--processes", type=int, metavar="N", help="limit on processes and threads")
        add("--ttl", metavar="DURATION", help="destroy it after this long, such as 1h30m")
        add("--on-expiry", choices=["destroy", "pause"], help="what the end of --ttl does; default: destroy")
        add("--idle-pause", metavar="DURATION", help="pause it when idle this long, until its next request")
        add_network_options(self)
        add("--secret", action="append", metavar="NAME", help="let it use a secret, whose placeholder is in $NAME")

    def add_process(self) -> None:
        self.add_environment()
        self.add_argument("-w", "--workdir", metavar="DIR", help="default: the image's, or /workspace")
        self.add_argument("-u", "--user", metavar="USER[:GROUP]", help="default: the image's, or root")

    def add_command(self) -> None:
        self.add_process()
        add = self.add_argument
        add("-i", "--interactive", action="store_true", help="pass standard input on")
        add("-t", "--tty", action="store_true", help="give the command a terminal")
        add("--timeout", metavar="DURATION", help="kill the command and its descendants after this long")
        add("command", nargs=argparse.REMAINDER, help="the program and its arguments")


def without_separator(words: list[str]) -> list[str]:
    return words[1:] if words[:1] == ["--"] else words


def creation_options(options: argparse.Namespace) -> Options:
    origin = {"image": options.image, "snapshot": options.snapshot, "runtime": options.runtime}
    storage = {"volumes": volumes_of(options), "mounts": mounts_of(options)}
    return cast(Options, origin | storage | fork_options(options))


def fork_options(options: argparse.Namespace) -> ForkOptions:
    return ForkOptions(
        cpus=options.cpus,
        memory=options.memory,
        disk=options.disk,
        processes=options.processes,
        ttl=options.ttl,
        on_expiry=options.on_expiry,
        idle_pause=options.idle_pause,
        tags=tags_of(options),
        network=network_of(options),
        secrets=options.secret,
    )


def tags_of(options: argparse.Namespace) -> dict[str, str]:
    tags: dict[str, str] = {}
    for tag in options.tag:
        key, equals, value = tag.partition("=")
        if not equals:
            raise InvalidError(f"--tag takes KEY=VALUE, not {tag!r}.")
        if tags.setdefault(key, value) != value:
            raise InvalidError(f"--tag has two values for {key!r}.")
    return tags


def environment_of(options: argparse.Namespace) -> dict[str, str]:
    given: dict[str, str | None] = {}
    for file in options.env_file:
        given |= read_env_file(Path(file))
    return assignments(options.env, given)


def assignments(words: list[str], earlier: dict[str, str | None] | None = None) -> dict[str, str]:
    """A name without a value takes this process's own, if it has one."""
    given = dict(earlier or {})
    for assignment in words:
        name, equals, text = assignment.partition("=")
        given[name] = text if equals else None
    values = {name: os.environ.get(name) if value is None else value for name, value in given.items()}
    return {name: value for name, value in values.items() if value is not None}
