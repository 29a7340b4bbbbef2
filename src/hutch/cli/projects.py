"""`hutch project`."""

import argparse
from typing import get_args

from ..models.records import from_json
from ..models.team import IN_BYTES, ProjectInfo, Resource
from ..models.units import format_size
from ..sdk.client import segment
from .arguments import Parser
from .calls import call
from .report import print_json, print_table

_RESOURCES: tuple[Resource, ...] = get_args(Resource)
_MEANINGS = {
    "sandboxes": "how many, running or paused",
    "cpus": "their CPU limits together",
    "memory": "their memory limits together",
    "disk": "their disk limits together",
    "pool": "the sizes of its pools together",
    "tasks": "how many that have not ended",
}


def project(parser: Parser, words: list[str]) -> int | None:
    return parser.dispatch(words, set_, ls)


def set_(parser: Parser, words: list[str]) -> None:
    """Make a project, or change its quotas"""
    parser.epilog = "A quota that is left out stays as it is, and `none` lifts it."
    parser.add_argument("name")
    for what in _RESOURCES:
        meaning = _MEANINGS.get(what, f"its {what} together")
        parser.add_argument(f"--{what}", metavar="SIZE" if what in IN_BYTES else "N", help=meaning)
    private = "whether its callers may open private addresses; default: no"
    parser.add_argument("--private-networks", action=argparse.BooleanOptionalAction, help=private)
    parser.add_json()
    options, quotas = parser.parse_args(words), dict[str, object]()
    for what in _RESOURCES:
        if (given := getattr(options, what)) is not None:
            kind = str if what in IN_BYTES else float if what == "cpus" else int
            try:
                quotas[what] = None if given == "none" else kind(given)
            except ValueError:
                parser.error(f"--{what} takes a number or `none`, not {given!r}")
    change = {"quotas": quotas, "private_networks": options.private_networks}
    info = from_json(ProjectInfo, call("PUT", f"/projects/{segment(options.name)}", change))
    print_json(info) if options.json else _print([info])


def ls(parser: Parser, words: list[str]) -> None:
    """List projects, with what each has used of its quotas"""
    parser.add_json()
    options = parser.parse_args(words)
    found = [from_json(ProjectInfo, each) for each in call("GET", "/projects")["projects"]]
    print_json(found) if options.json else _print(found)


def _print(projects: list[ProjectInfo]) -> None:
    def usage(info: ProjectInfo, what: Resource) -> str:
        show = format_size if what in IN_BYTES else "{:g}".format
        return show(info.used[what]) + (f"/{show(info.quotas[what])}" if what in info.quotas else "")

    rows = [
        (info.name, *(usage(info, what) for what in _RESOURCES), "yes" if info.private_networks else "no")
        for info in projects
    ]
    print_table([("NAME", *map(str.upper, _RESOURCES), "PRIVATE NETWORKS"), *rows])
