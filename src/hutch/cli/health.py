"""Commands that say how a running daemon stands."""

from ..models.health import Check, Occupant, Slo
from ..models.records import from_json
from ..models.units import format_duration, format_size
from .arguments import Parser
from .calls import call
from .report import print_json, print_table


def health(parser: Parser, words: list[str]) -> int:
    parser.epilog = "The exit code is 1 if a check has failed."
    parser.add_json()
    options, reply = parser.parse_args(words), call("GET", "/health")
    checks = [from_json(Check, each) for each in reply["checks"]]
    print_json(checks) if options.json else print_table((each.outcome, each.name, each.detail) for each in checks)
    return int(reply["status"] == "failed")


def slo(parser: Parser, words: list[str]) -> None:
    parser.epilog = "At a burn rate of 1, the budget lasts for just its window."
    parser.add_json()
    options = parser.parse_args(words)
    found = [from_json(Slo, each) for each in call("GET", "/slos")["slos"]]
    if options.json:
        return print_json(found)
    rows = [
        (
            each.name,
            each.description,
            format_duration(each.window),
            f"{100 * each.target:g}%",
            None if each.attained is None else f"{each.attained:.2%}",
            "spent" if each.budget_left < 0 else f"{each.budget_left:.0%}",
            *(None if rate is None else f"{rate:.3g}" for rate in each.burn_rate.values()),
            each.advice,
        )
        for each in found
    ]
    periods = [f"BURN {period.upper()}" for period in found[0].burn_rate]
    return print_table([("NAME", "OBJECTIVE", "WINDOW", "TARGET", "MET", "BUDGET LEFT", *periods, "ADVICE"), *rows])


def df(parser: Parser, words: list[str]) -> None:
    parser.add_json()
    options = parser.parse_args(words)
    found = [from_json(Occupant, each) for each in call("GET", "/storage")["occupants"]]
    rows = [*((each.kind, format_size(each.size)) for each in found)]
    print_json(found) if options.json else print_table(
        [*rows, ("free", format_size(call("GET", "/status")["disk_available"]))]
    )
