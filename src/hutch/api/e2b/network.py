"""E2B's egress rules, in which an allowance wins, as Hutch's, in which a denial does."""

from ipaddress import ip_network
from typing import Annotated

from pydantic import Field

from ...models.access import MAX_RULES, NetworkRules, in_full
from ...models.errors import InvalidError
from ...models.records import Network
from ...models.rules import ALL_PORTS, ANY, parse_rule
from ...models.rules import Network as Addresses
from .errors import Unsupported
from .routing import Message, native

_EVERYTHING = ip_network("0.0.0.0/0")
_Rules = Annotated[list[str], Field(max_length=MAX_RULES)]


class Egress(Message):
    allow_out: _Rules = []
    deny_out: _Rules = []


def rules_for(egress: Egress, internet: bool | None, default: Network) -> NetworkRules:
    """What E2B would leave open gets the owner's `default`, whose denials always hold."""
    usual = in_full(default)
    allowed, denied = ([parse_rule(each) for each in given] for given in (egress.allow_out, egress.deny_out))
    if any(rule.ports != ALL_PORTS for rule in (*allowed, *denied)):
        raise Unsupported("ports in E2B's rules; `hutch network` takes them")
    if any(not rule.network for rule in denied):
        raise InvalidError("denyOut: must have only addresses and CIDR blocks")
    allow = [ANY if rule.network == _EVERYTHING else str(rule) for rule in allowed]
    closed = [rule.network for rule in denied if rule.network]
    if internet is False or _EVERYTHING in closed:
        return native(NetworkRules, **usual | {"allow": allow})
    if closed and any(not rule.network for rule in allowed):
        raise InvalidError(f"allowOut: names can be allowed only if denyOut has {_EVERYTHING}")
    for opening in (rule.network for rule in allowed if rule.network):
        closed = [rest for each in closed for rest in _without(each, opening)]
        if len(closed) > MAX_RULES:
            raise InvalidError(f"denyOut: without what allowOut has, it comes to over {MAX_RULES} blocks")
    return native(
        NetworkRules, **usual | {"allow": [*usual["allow"], *allow], "deny": [*usual["deny"], *map(str, closed)]}
    )


def _without(block: Addresses, opening: Addresses) -> list[Addresses]:
    if not block.overlaps(opening):
        return [block]
    return [] if opening.prefixlen <= block.prefixlen else list(block.address_exclude(opening))  # type: ignore[arg-type]
