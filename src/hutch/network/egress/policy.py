"""Decides what a sandbox may look up and connect to."""

from collections.abc import Mapping

from ...models.rules import ALL_PORTS, ANY, Address, Rule, parse_rule
from ..orders import Rules
from .ranges import closed_range, plain


class Refused(Exception):
    """Its text is the rule."""


class Policy:
    def __init__(self, rules: Rules, mirrors: Mapping[tuple[str, int], list[Rule]] = {}) -> None:
        """The owner's `mirrors` of a host and port may be reached whenever that may, wherever they are."""
        self._allow, self._deny = [parse_rule(r) for r in rules["allow"]], [parse_rule(r) for r in rules["deny"]]
        self._opening = None if (opening := rules.get("opening")) is None else list(map(parse_rule, opening))
        self._unlisted = "not in the allow list" if self._allow else "the network is none"
        self._mirrors: list[Rule] = []
        self._mirrors = [rule for origin, rules in mirrors.items() if self.permits(*origin) for rule in rules]
        self._by_name = [rule for rule in (*self._allow, *self._deny, *self._mirrors) if rule.by_name]
        self.denies_names = any(rule.by_name for rule in self._deny)

    def exact_names(self) -> list[str]:
        return [rule.name for rule in self._by_name if rule.name and rule.name[0] != ANY]

    def singles_out(self, name: str) -> bool:
        """Whether a connection to it has to be told from others to the same address."""
        return any(rule.names(name) for rule in self._by_name)

    def check_lookup(self, name: str, address: Address | None = None) -> None:
        """Raises unless it might be reached on some port."""
        self._check(name, address, None)

    def check(self, name: str | None, address: Address | None, port: int) -> None:
        """Without an `address`, it is for the name alone."""
        self._check(name, address, port)

    def permits(self, name: str | None, port: int, address: Address | None = None) -> bool:
        try:
            self._check(name, address, port)
        except Refused:
            return False
        return True

    def _check(self, name: str | None, address: Address | None, port: int | None) -> None:
        address = plain(address) if address else None

        def matching(rules: list[Rule]) -> list[Rule]:
            return [rule for rule in rules if rule.matches(name, address, rule.ports[0] if port is None else port)]

        for rule in matching(self._deny):
            if port is not None or rule.ports == ALL_PORTS:
                raise Refused(f"deny {rule}")
        if matching(self._mirrors):
            return
        allowing = matching(self._allow)
        if self._allow and address and (closed := closed_range(address)):
            widest, what = closed

            def opened(rules: list[Rule]) -> bool:
                return any(rule.network and rule.network.prefixlen >= widest.prefixlen for rule in rules)

            if not opened(allowing):
                raise Refused(f"{address} is {what}, and no CIDR allows it")
            if self._opening is not None and not opened(matching(self._opening)):
                raise Refused(f"{address} is {what}, and the sandbox's project may open none")
        if not allowing:
            raise Refused(self._unlisted)
