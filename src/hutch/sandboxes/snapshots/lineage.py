"""The tree that snapshots make through their parents."""

from collections import Counter
from collections.abc import Container, Iterable, Mapping

from ...models.records import SnapshotInfo


def ancestry(snapshots: Mapping[str, SnapshotInfo], ids: Iterable[str | None]) -> set[str]:
    """Those, and all that they descend from."""
    found: set[str] = set()
    for id in ids:
        while id and id in snapshots and id not in found:
            found.add(id)
            id = snapshots[id].parent
    return found


def prune(
    snapshots: Mapping[str, SnapshotInfo], pinned: Container[str | None]
) -> tuple[set[str], dict[str, str | None]]:
    """The deleted snapshots that the tree can do without, and the new parents of their children.

    One stays where lines part, or if it is `pinned`. Parents must come before their children.
    """
    lines: Counter[str | None] = Counter()
    needless = set()
    for info in reversed(list(snapshots.values())):
        if info.deleted_at and info.id not in pinned and lines[info.id] < 2:
            needless.add(info.id)
        lines[info.parent] += info.id not in needless or lines[info.id] > 0
    nearest: dict[str | None, str | None] = {}
    parents = {}
    for info in snapshots.values():
        parent = nearest.get(info.parent, info.parent)
        if info.id in needless:
            nearest[info.id] = parent
        elif parent != info.parent:
            parents[info.id] = parent
    return needless, parents
