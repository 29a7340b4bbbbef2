"""The service level objectives, and how each stands by the tallies in the store."""

import time
from collections.abc import Mapping
from dataclasses import dataclass

from ..models.health import Objective, Slo
from ..store import tallies
from ..store.database import Database

_DAY = 86400
LONGEST_WINDOW = 30 * _DAY
_PERIODS = {"1h": 3600, "6h": 6 * 3600, "3d": 3 * _DAY}
_ADVICE = {0.5: "normal", 0.25: "careful", 0.1: "freeze what is not critical", float("-inf"): "reliability fixes only"}


@dataclass(frozen=True)
class _Objective:
    """One that is counted `in_seconds` has its whole window's budget from the start."""

    description: str
    target: float
    days: int
    in_seconds: bool = False


_OBJECTIVES: dict[Objective, _Objective] = {
    "tasks": _Objective("Tasks succeed", 0.95, 7),
    "tasks_by_hutch": _Objective("Tasks succeed, leaving out agents' failures and cancellations", 0.95, 7),
    "submission": _Objective("A submission is accepted within 5 s", 0.99, 1),
    "end_to_end": _Objective("A task ends within its timeout plus 10 m", 0.95, 7),
    "clones": _Objective("Clones succeed", 0.98, 1),
    "provisions": _Objective("Tasks' sandboxes start", 0.97, 1),
    "collections": _Objective("Results are collected", 0.99, 7),
    "provision_latency": _Objective("A task's sandbox starts within 5 m", 0.95, 1),
    "storage": _Objective("Storage is below the critical level", 0.999, 30, in_seconds=True),
    "uptime": _Objective("The daemon is up", 0.995, 30, in_seconds=True),
    "staging_time": _Objective("Staging takes under 1 m", 0.95, 1),
    "provisioning_time": _Objective("Provisioning takes under 5 m", 0.95, 1),
    "start_time": _Objective("A task that is ready runs within 30 s", 0.95, 1),
    "completing_time": _Objective("Completing takes under 10 m", 0.95, 1),
    "hangs_noticed": _Objective("A hang is noticed within 1 m of its threshold", 1, 30),
    "recoveries": _Objective("A restart rebuilds all state within 5 m", 1, 30),
}


async def report(database: Database, targets: Mapping[Objective, float]) -> list[Slo]:
    now = time.time()
    starts = {
        str(name): [now - min(seconds, each.days * _DAY) for seconds in (LONGEST_WINDOW, *_PERIODS.values())]
        for name, each in _OBJECTIVES.items()
    }
    sums = await database.run(tallies.since, starts)
    return [_slo(name, each, targets.get(name, each.target), sums[name]) for name, each in _OBJECTIVES.items()]


def _slo(name: str, objective: _Objective, target: float, sums: list[tallies.Tally]) -> Slo:
    ((good, bad), *recent), window = sums, objective.days * _DAY
    budget = (1 - target) * (window if objective.in_seconds else good + bad)

    def burnt(failures: float) -> float:
        return round(failures / budget, 6) if budget else float(failures > 0)

    def rate(tally: tallies.Tally) -> float | None:
        return round(tally[1] / sum(tally) / (1 - target), 6) if sum(tally) and target < 1 else None

    left = 1 - burnt(bad)
    return Slo(
        name=name,
        description=objective.description,
        target=target,
        window=window,
        good=good,
        bad=bad,
        attained=good / (good + bad) if good + bad else None,
        budget_left=left,
        burn_rate={period: rate(tally) for period, tally in zip(_PERIODS, recent, strict=True)},
        burnt={period: burnt(tally[1]) for period, tally in zip(_PERIODS, recent, strict=True)},
        advice=next(advice for least, advice in _ADVICE.items() if left > least),
    )
