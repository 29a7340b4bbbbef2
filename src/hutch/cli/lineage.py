"""Draws the tree of snapshots. A line of descent runs straight down, and moves right only where it parts."""

from collections import defaultdict
from collections.abc import Iterator

from ..models.records import SandboxInfo, SnapshotInfo
from ..models.units import format_size
from .report import relative

Node = SnapshotInfo | SandboxInfo


def draw_lineage(snapshots: list[SnapshotInfo], sandboxes: list[SandboxInfo]) -> Iterator[str]:
    """Both are oldest first."""
    children: defaultdict[str | None, list[Node]] = defaultdict(list)
    for sandbox in sandboxes:
        children[sandbox.head].append(sandbox)
    for snapshot in snapshots:
        children[snapshot.parent].append(snapshot)
    names = {sandbox.id: sandbox.name or sandbox.id for sandbox in sandboxes}
    for number, root in enumerate(children[None]):
        if number:
            yield ""
        pending = [(root, "", "")]
        while pending:
            node, first, rest = pending.pop()
            yield first + _describe(node, names)
            if children[node.id]:
                *others, last = children[node.id]
                pending.append((last, rest + "└─" * bool(others), rest + "  " * bool(others)))
                pending += [(other, rest + "├─", rest + "│ ") for other in reversed(others)]


def _describe(node: Node, names: dict[str, str]) -> str:
    words: list[str | None] = [node.id, node.name]
    if isinstance(node, SandboxInfo):
        source = node.forked_from and f"fork of {names.get(node.forked_from, node.forked_from)}"
        return "▶ " + "  ".join(filter(None, [*words, node.state, source]))
    source = names.get(node.sandbox, node.sandbox)
    what = {"fork": f"{source} forked", "restore": f"{source} before a restore"}.get(node.taken_by, f"of {source}")
    if node.deleted_at:
        words += ["(deleted)" if node.taken_by != "fork" else None]
    else:
        words += [format_size(node.size), "files only" if node.files_only else None]
    return ("○ " if node.deleted_at else "● ") + "  ".join(filter(None, [*words, what, relative(node.created_at)]))
