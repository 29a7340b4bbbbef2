"""Queries on how often each objective was met, in periods of five minutes."""

from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from .schema import tallies

PERIOD = 300
# Good and bad.
Tally = tuple[float, float]


def add(connection: sa.Connection, node: str, counts: Mapping[tuple[str, int], Tally]) -> None:
    """`counts` are by objective and period."""
    for (objective, period), (good, bad) in counts.items():
        key = {"objective": objective, "period": period, "node": node}
        more = tallies.update().filter_by(**key).values(good=tallies.c.good + good, bad=tallies.c.bad + bad)
        if not connection.execute(more).rowcount:
            connection.execute(tallies.insert(), key | {"good": good, "bad": bad})


def since(connection: sa.Connection, moments: Mapping[str, Sequence[float]]) -> dict[str, list[Tally]]:
    """For each objective, the sums from each of its moments on."""

    def total(objective: str, moment: float) -> Tally:
        sums = sa.select(sa.func.sum(tallies.c.good), sa.func.sum(tallies.c.bad))
        query = sums.where(tallies.c.objective == objective, tallies.c.period > moment - PERIOD)
        good, bad = connection.execute(query).one()
        return good or 0, bad or 0

    return {objective: [total(objective, each) for each in starts] for objective, starts in moments.items()}


def forget(connection: sa.Connection, before: float) -> None:
    connection.execute(tallies.delete().where(tallies.c.period < before))
