"""`hutch token` and `hutch audit`."""

from datetime import UTC, datetime

from ..models.records import from_json
from ..models.team import AuditEntry, TokenInfo
from ..sdk.client import segment
from .arguments import Parser
from .calls import call
from .report import for_each_named, print_json, print_table, relative


def token(parser: Parser, words: list[str]) -> int | None:
    return parser.dispatch(words, create, ls, revoke)


def create(parser: Parser, words: list[str]) -> None:
    """Make a token, and print it this once"""
    parser.add_argument("name", help="whose it is, which the audit log shows")
    parser.add_argument("--role", choices=["read-only", "user", "admin"], default="user", help="default: user")
    parser.add_argument("--project", help="default: your own")
    parser.add_argument("--ttl", default="90d", metavar="DURATION", help="or `never`; default: 90d")
    parser.add_json()
    options = parser.parse_args(words)
    ttl = None if options.ttl == "never" else options.ttl
    wanted = {"name": options.name, "role": options.role, "project": options.project, "ttl": ttl}
    made = from_json(TokenInfo, call("POST", "/tokens", wanted))
    print_json(made) if options.json else print(made.token)


def ls(parser: Parser, words: list[str]) -> None:
    """List tokens"""
    parser.add_argument("--project", help="default: all that you may see")
    parser.add_json()
    options = parser.parse_args(words)
    found = [
        from_json(TokenInfo, each) for each in call("GET", "/tokens", query={"project": options.project})["tokens"]
    ]
    rows = [(t.name, t.project, t.role, relative(t.created_at), _expiry(t.expires_at)) for t in found]
    print_json(found) if options.json else print_table([("NAME", "PROJECT", "ROLE", "CREATED", "EXPIRES"), *rows])


def revoke(parser: Parser, words: list[str]) -> int:
    """End tokens, and their requests that are under way"""
    parser.add_argument("names", nargs="+", metavar="NAME")
    parser.add_argument("--project", help="default: your own")
    options = parser.parse_args(words)
    query = {"project": options.project}
    return for_each_named(options.names, lambda name: call("DELETE", f"/tokens/{segment(name)}", query=query))


def audit(parser: Parser, words: list[str]) -> None:
    parser.add_argument("--project", help="default: all that you may see")
    parser.add_argument("--token", metavar="NAME", help="only what was done with this one")
    parser.add_argument("-n", "--last", type=int, default=50, metavar="N", help="how many; default: 50")
    parser.add_json()
    options = parser.parse_args(words)
    found, query = list[AuditEntry](), {"project": options.project, "token": options.token}
    while len(found) < options.last:
        page = call("GET", "/audit", query=query | {"limit": min(options.last - len(found), 1000)})
        found += [from_json(AuditEntry, each) for each in page["entries"]]
        if (cursor := page["next_cursor"]) is None:
            break
        query["cursor"] = cursor
    if options.json:
        return print_json(found[::-1])
    rows = [
        (
            f"{each.occurred_at.astimezone():%F %T}",
            each.project,
            each.token or "(socket)",
            each.address,
            f"{each.interface} {each.action}",
            each.status,
            ",".join(each.targets) or None,
            each.path,
        )
        for each in reversed(found)
    ]
    return print_table([("TIME", "PROJECT", "TOKEN", "FROM", "ACTION", "STATUS", "TARGETS", "PATH"), *rows])


def _expiry(moment: datetime | None) -> str:
    return f"{'expired ' * (moment <= datetime.now(UTC))}{relative(moment)}" if moment else "never"
