"""Random sequences of operations, against a model in which a sandbox's state is a list of values."""

from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support.memory import remember, start_keeper

from hutch import ConflictError, PausedError, Sandbox, Snapshot
from hutch.models.records import SnapshotInfo
from hutch.sandboxes.snapshots.lineage import ancestry, prune

CHOICE = st.integers(0, 1000)
MOST_SANDBOXES = 5


@dataclass
class State:
    """`past` are the snapshots that it descends from."""

    values: tuple = ()
    past: frozenset = frozenset()


@dataclass
class Live:
    sandbox: Sandbox
    state: State
    paused: bool = False
    history: set = field(default_factory=set)


def pick(items, choice):
    return list(items)[choice % len(items)]


class Machine(RuleBasedStateMachine):
    daemon = None

    def __init__(self):
        super().__init__()
        self.live, self.snapshots, self.undo, self.counter = [], {}, {}, 0

    @initialize()
    def begin(self):
        start_keeper(sandbox := Sandbox.create())
        self.add(sandbox, State())
        self.snapshot(0)

    def add(self, sandbox, state):
        self.live.append(Live(sandbox, state, history=set(state.past)))
        if len(self.live) > MOST_SANDBOXES:
            self.destroy(0)

    def saved(self, live, id):
        self.snapshots[id] = State(live.state.values, live.state.past | {id})
        live.history.add(id)
        return self.snapshots[id]

    @rule(choice=CHOICE)
    def write(self, choice):
        live, self.counter = pick(self.live, choice), self.counter + 1
        if live.paused:
            with pytest.raises(PausedError):
                remember(live.sandbox, self.counter)
        else:
            remember(live.sandbox, self.counter)
            live.state = State((*live.state.values, str(self.counter)), live.state.past)

    @rule(choice=CHOICE)
    def snapshot(self, choice):
        live = pick(self.live, choice)
        live.state = self.saved(live, live.sandbox.snapshot().id)
        self.write(choice)

    @rule(choice=CHOICE, count=st.integers(1, 2))
    def fork(self, choice, count):
        live = pick(self.live, choice)
        for fork in live.sandbox.fork(count):
            self.add(fork, live.state)
        self.write(-1)

    @precondition(lambda self: self.snapshots)
    @rule(choice=CHOICE)
    def create(self, choice):
        self.add(Sandbox.create(snapshot=(id := pick(self.snapshots, choice))), self.snapshots[id])
        self.write(-1)

    @rule(choice=CHOICE)
    def pause_or_resume(self, choice):
        live = pick(self.live, choice)
        live.sandbox.resume() if live.paused else live.sandbox.pause()
        live.paused = not live.paused

    @precondition(lambda self: self.snapshots)
    @rule(choice=CHOICE, other=CHOICE)
    def restore(self, choice, other):
        live, id = pick(self.live, choice), pick(self.snapshots, other)
        if id not in live.history:
            with pytest.raises(ConflictError, match="history"):
                live.sandbox.restore(id)
            return
        live.sandbox.restore(id)
        self.saved(live, left := Snapshot.list()[0].id)
        live.state, live.paused = self.snapshots[id], False
        (undo := self.undo.setdefault(live.sandbox.id, [])).append(left)
        for dropped in [each for each in undo if each in self.snapshots][:-8]:
            del self.snapshots[dropped]

    @precondition(lambda self: self.snapshots)
    @rule(choice=CHOICE)
    def delete(self, choice):
        Snapshot.get(id := pick(self.snapshots, choice)).delete()
        del self.snapshots[id]

    @precondition(lambda self: len(self.live) > 1)
    @rule(choice=CHOICE)
    def destroy(self, choice):
        sandbox = self.live.pop(choice % len(self.live)).sandbox
        sandbox.destroy()
        for id in self.undo.pop(sandbox.id, []):
            self.snapshots.pop(id, None)

    @precondition(lambda self: self.counter % 7 == 6)
    @rule()
    def crash_the_daemon(self):
        self.daemon.restart()
        self.counter += 1

    @invariant()
    def all_is_as_the_model_says(self):
        for live in self.live:
            assert live.sandbox.info().state == ("paused" if live.paused else "running")
            if not live.paused:
                assert remember(live.sandbox) == (list(live.state.values),) * 2
            assert {each.id for each in Snapshot.list(sandbox=live.sandbox)} == live.history & set(self.snapshots)
        tree = {each.id: each.last_seen for each in Snapshot.list(deleted=True)}
        assert {id for id, info in tree.items() if not info.deleted_at} == set(self.snapshots)
        for id, state in self.snapshots.items():
            assert ancestry(tree, [id]) & set(self.snapshots) == state.past & set(self.snapshots)

    def teardown(self):
        self.daemon.destroy_all()


@pytest.mark.parametrize(
    "examples",
    [
        pytest.param(3, marks=[pytest.mark.slow, pytest.mark.timeout(600)]),
        pytest.param(60, marks=[pytest.mark.soak, pytest.mark.timeout(3600)]),
    ],
)
def test_random_operations_agree_with_the_model(daemon, examples, monkeypatch):
    monkeypatch.setattr(Machine, "daemon", daemon)
    limits = {"max_examples": examples, "stateful_step_count": 30, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(Machine, settings=settings(phases=[Phase.generate], **limits))


@given(st.lists(st.tuples(CHOICE, st.booleans(), st.booleans()), max_size=30))
def test_pruning_the_tree_changes_no_ancestry_and_leaves_nothing_needless(shape):
    tree, pinned = {}, set()
    for number, (parent, deleted, pin) in enumerate(shape, 1):
        tree[str(number)] = info = SnapshotInfo(str(number), *[None] * 16)
        info.parent, info.deleted_at = str(parent % number) if parent % number else None, deleted
        pinned |= {info.id} if pin and parent % 3 == 0 else set()
    before = {id: ancestry(tree, [id]) for id in tree}
    needless, parents = prune(tree, pinned)
    kept = {id: info for id, info in tree.items() if id not in needless}
    for id, parent in parents.items():
        kept[id].parent = parent
    assert all(tree[id].deleted_at and id not in pinned for id in needless)
    assert all(ancestry(kept, [id]) == before[id] - needless for id in kept)
    assert prune(kept, pinned) == (set(), {})
