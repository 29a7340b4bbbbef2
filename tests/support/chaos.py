"""Runs tasks while the daemon and sandboxes are killed, the disk fills and the git server misbehaves.

The seed fixes the tasks and the order of the faults. Where each fault lands depends on timing.
"""

import argparse
import contextlib
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from hutch import ConflictError, HutchError, Sandbox, Secrets, Snapshot, Task
from hutch.host.processes import HostProcess

from . import runtime
from .daemon import Daemon, eventually
from .disks import filled, small_disk
from .drills import run_drills
from .forge import TOKEN, commit, git
from .tasks import events, output
from .world import World

# Enough tries that no fault but a full disk, which is never retried, may change how a task ends.
SETTINGS = """
[capacity]
disk_reserve = "300M"
[tasks]
concurrency = 8
resumes = 100
checkpoint_share = 0.3
circuit_wait = 1
timeouts.grace = 1
retries.git = {attempts = 100, first = 0.1, longest = 1}
retries.provision = {attempts = 100, first = 0.1, longest = 1}
retries.artifacts = {first = 0.1}
retries.reach = {first = 0.1}
retries.storage = {first = 0.1, longest = 0.5}
retries.webhook = {attempts = 100, first = 0.1, longest = 1}
"""
ENDINGS = {
    "plain": ("completed", None),
    "commits": ("completed", None),
    "forks": ("completed", None),
    "pushes": ("completed", None),
    "fails": ("failed", "agent"),
    "unverified": ("failed", "verify"),
    "cancelled": ("cancelled", "cancelled"),
    "missing": ("failed", "staging"),
}
_WAIT_SECONDS = 600 * runtime.PATIENCE


@dataclass
class Plan:
    number: int
    kind: str
    steps: int
    task: Task | None = None

    def manifest(self, forge):
        """Its commands wait out a full disk, and would say so if they ran twice."""
        put = 'put() { until printf "$2" 2>/dev/null >$1; do sleep 0.1; done; }'
        work = f"for i in $(seq {self.steps}); do echo step $i; sleep 0.1; done"
        write = f"put file 'base\\n{self.number}\\n'; put report {self.number}; rm gone; echo written"
        last = {"fails": "exit 3", "cancelled": "sleep 3600", "commits": "git commit -qam x 2>/dev/null; true"}
        manifest = {
            "metadata": {"id": f"chaos-{self.number}"},
            "repository": {"url": forge.url("chaos")},
            "setup": f"{put}; put from-setup x",
            "agent": {"kind": "command", "command": f"{put}; {work}; {write}; {last.get(self.kind, '')}"},
            "verify": "false" if self.kind == "unverified" else f"grep -qx {self.number} file",
            "attempts": 2 if self.kind == "forks" else 1,
            "lifecycle": {"checkpoint_every": 1, "artifact_patterns": "report"},
        }
        if self.kind == "pushes":
            manifest["repository"] |= {"secret": "GIT", "push_branch": f"result-{self.number}"}
            manifest["lifecycle"]["webhook"] = "https://hooks.example.com/hook"
        if self.kind == "missing":
            manifest["repository"]["branch"] = "absent"
        return manifest


class Chaos:
    def __init__(self, seed, daemon, forge, disk):
        self.counts, self._random = Counter(), random.Random(seed)
        self._daemon, self._forge, self._disk = daemon, forge, disk
        self._over, self._full_spells = threading.Event(), []

    def run(self, count):
        plans = [Plan(n, list(ENDINGS)[n % len(ENDINGS)], self._random.randrange(1, 25)) for n in range(count)]
        self._random.shuffle(plans)
        self._source = self._forge.directory / "chaos"
        commit(self._source, {"file": "base\n", "gone": "x\n", ".gitignore": "report\n"})
        Secrets().set("GIT", TOKEN, hosts=["git.example.com"])
        with ThreadPoolExecutor(1) as vandal, ThreadPoolExecutor(16) as users:
            faults = vandal.submit(self._make_trouble)
            try:
                list(users.map(self._see_through, plans))
            finally:
                self._over.set()
                users.shutdown(cancel_futures=True)
            faults.result()
        wrong = []
        for plan in plans:
            try:
                self._check(plan)
            except (AssertionError, HutchError) as error:
                wrong.append(f"{plan.task.id} ({plan.kind}): {error}")
        assert not wrong, "\n".join(wrong)
        eventually(lambda: not Sandbox.list())
        assert {each.last_seen.tags["task"] for each in Snapshot.list()}.isdisjoint(
            each.id for each in Task.list(state="completed")
        )

    def _make_trouble(self):
        faults = [self._kill_daemon, self._kill_sandbox, self._kill_sandbox, self._fill_disk, self._upset_git]
        while True:
            for fault in self._random.sample(faults, len(faults)):
                if self._over.wait(self._random.uniform(0.2, 4) * runtime.PACE):
                    return
                fault(random.Random(self._random.random()))
                self.counts[fault.__name__.strip("_").replace("_", " ")] += 1

    def _kill_daemon(self, _):
        self._daemon.restart()

    def _kill_sandbox(self, chance):
        machines = [each for each in self._daemon.manifests().values() if each["instance"] and each["project"]]
        for machine in chance.sample(machines, min(len(machines), 2)):
            with (
                contextlib.suppress(ProcessLookupError),
                contextlib.closing(HostProcess(machine["instance"]["pid"], machine["instance"]["started"])) as its,
            ):
                its.signal(signal.SIGKILL)

    def _fill_disk(self, chance):
        """Into the reserve, or to the last byte."""
        self._full_spells.append(spell := [time.time(), float("inf")])
        with filled(self._disk, chance.choice([0, 100 << 20])):
            time.sleep(chance.uniform(0.3, 1.5))
        spell[1] = time.time() + 1.5  # Sandboxes' disks are let go at the daemon's next look.

    def _upset_git(self, chance):
        mood, until = chance.choice([503, "cut", 1.5]), time.monotonic() + chance.uniform(1, 3)
        self._forge.mood = lambda: mood if time.monotonic() < until else None

    def _see_through(self, plan):
        plan.task = _insist(lambda: Task.submit(plan.manifest(self._forge)))
        while True:
            task = plan.task
            if plan.kind == "cancelled":
                _insist(lambda task=task: any("written" in entry.text for entry in task.logs(streams=["stdout"])))
                _insist(task.cancel)
            while (info := task.wait(_WAIT_SECONDS)).failure == "collection":
                assert self._met_a_full_disk(info), info
                self.counts["collected again"] += 1
                time.sleep(0.5)
                try:
                    _insist(task.collect)
                except ConflictError:  # The sandbox that was kept has been killed too.
                    break
            uncollected = plan.kind != "cancelled" and info.attempt and info.attempts[info.attempt - 1].uncollected
            if info.failure not in ("disk_full", "collection", "sandbox_lost") and not uncollected:
                return
            assert self._met_a_full_disk(info), info
            self.counts["failed on a full disk, and retried"] += 1
            plan.task = _insist(lambda task=task: task.retry(id=f"{task.id}.again"))

    def _met_a_full_disk(self, info):
        return any(
            info.started_at.timestamp() < end and info.ended_at.timestamp() > at for at, end in self._full_spells
        )

    def _check(self, plan):
        info, task = plan.task.info(), plan.task
        assert (info.state, info.failure) == ENDINGS[plan.kind], info
        self.counts[info.state] += 1
        if plan.kind == "missing":
            assert "absent not found" in info.error, info
            return
        lost = [entry for entry in task.events() if entry.label == "lost" and entry.attempt == info.attempt]
        self.counts["sandboxes lost"] += len(events(task, "lost"))
        self.counts["resumed from a checkpoint"] += sum("goes on from" in each for each in events(task, "resumed"))
        lines, expected = output(task, attempt=info.attempt).splitlines(), [f"step {n + 1}" for n in range(plan.steps)]
        assert (list(dict.fromkeys(lines)) if lost else lines) == [*expected, "written"], (info, lines)
        if lost and plan.kind == "cancelled":  # Its patch is that of whatever moment it had gone back to.
            return
        with tempfile.TemporaryDirectory() as checkout:
            git(checkout, "clone", "-q", self._source, ".")
            git(checkout, "apply", input=task.artifact())
            assert git(checkout, "status", "-s", "--ignored").split() == ["M", "file", "D", "gone"], info
            assert Path(checkout, "file").read_text() == f"base\n{plan.number}\n", info
        assert task.artifact("report") == b"%d" % plan.number, info
        if plan.kind == "pushes":
            assert git(self._source, "show", f"result-{plan.number}:file") == f"base\n{plan.number}", info
            assert eventually(lambda: task.info().webhook != "due", 60) and task.last_seen.webhook == "delivered"


def _insist(act):
    """As a user's program would, when the host is full."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            return act()
        except HutchError as error:
            if error.status < 500 or time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def run_chaos(world, seed, count):
    """Raises if anything is wrong or has leaked. Returns what happened, and how often."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, small_disk(Path(scratch), "6G") as disk:
        daemon = Daemon(SETTINGS + world.settings(), disk, world)
        os.environ["HUTCH_HOME"] = str(daemon.home)
        daemon.start()
        try:
            (chaos := Chaos(seed, daemon, world.site.forge, disk)).run(count)
            daemon.destroy_all()
            daemon.assert_holds_only_its_pool()
        finally:
            world.site.forge.mood = lambda: None
            print(*(line for line in (daemon.home / "daemon.log").open() if "Traceback" in line), sep="", end="")
            daemon.close()
    return chaos.counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(1 << 32))
    parser.add_argument("--tasks", type=int, default=200)
    parser.add_argument("--runbooks", action="store_true", help="instead, provoke and mend each runbook's situation")
    options, began = parser.parse_args(), time.monotonic()
    os.environ.pop("HUTCH_URL", None)
    if options.runbooks:
        with contextlib.closing(World()) as own, contextlib.redirect_stdout(None):  # The drills' own is for pytest.
            for runbook, seconds in run_drills(own):
                print(f"{runbook:<24}recovered in {seconds:.1f} s", file=sys.__stdout__, flush=True)
        raise SystemExit
    print(f"seed {options.seed}", flush=True)
    with contextlib.closing(World()) as own:
        happened = run_chaos(own, options.seed, options.tasks)
    print(*(f"{times:5} {what}" for what, times in sorted(happened.items())), sep="\n")
    print(f"All {options.tasks} tasks ended as they should, and nothing leaked, in {time.monotonic() - began:.0f} s.")
