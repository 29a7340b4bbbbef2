"""What the API reports about a node's health and its objectives."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["normal", "warning", "degraded", "critical", "emergency"]
Objective = Literal[
    "tasks",
    "tasks_by_hutch",
    "submission",
    "end_to_end",
    "clones",
    "provisions",
    "collections",
    "provision_latency",
    "storage",
    "uptime",
    "staging_time",
    "provisioning_time",
    "start_time",
    "completing_time",
    "hangs_noticed",
    "recoveries",
]


@dataclass
class Check:
    name: str
    outcome: Literal["ok", "warning", "failed"]
    detail: str


@dataclass
class Slo:
    """`good` and `bad` count what happened within the `window`, of seconds. Shares are from 0 to 1.

    `burn_rate` and `burnt` are by period. At a rate of 1, the budget lasts for just the window.
    """

    name: str
    description: str
    target: float
    window: float
    good: float
    bad: float
    attained: float | None
    budget_left: float
    burn_rate: dict[str, float | None]
    burnt: dict[str, float]
    advice: str


@dataclass
class Occupant:
    """A kind of thing that takes room in the home."""

    kind: str
    size: int


# The last member of a backup, which holds the number of its format.
BACKUP_END = "hutch-backup"
