"""Runs in an emulated host: `before` until its power is cut, and `after` when it has booted again."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

from hutch import Sandbox, Task

from .daemon import HUTCH, eventually
from .memory import remember, start_keeper
from .tasks import GATE, events, let_go, output, submit, until_output

HOME = Path("/var/tmp/power-cut")
SETTINGS = """
runtimes.default = "firecracker"
setup.firecracker = "/usr/local/bin/firecracker"
pool.size = 0
network = {default = "none", resolvers = ["127.0.0.1:9"]}
tasks.checkpoint_share = 1
"""
# It says the same number twice only if its memory has survived.
AGENT = f"me=$RANDOM$RANDOM; echo $me | tee first; {GATE}; echo $me | tee second"


def before():
    task = submit(AGENT, metadata={"id": "cut"}, lifecycle={"checkpoint_every": 5})
    start_keeper(sandbox := Sandbox.create(name="source"))
    until_output(task, "\n")
    taken = len(events(task, "checkpoint"))
    eventually(lambda: len(events(task, "checkpoint")) > taken + 1)
    for number in itertools.count():
        remember(sandbox, number)
        print("acknowledged", sandbox.snapshot().id)


def after(*acknowledged):
    task = Task.get("cut")
    eventually(lambda: events(task, "resumed"))
    let_go(task)
    assert task.wait(600).state == "completed", task.last_seen
    me, again = output(task).split()
    assert (me, task.artifact().count(f"+{me}\n".encode())) == (again, 2)
    assert Sandbox.get("source").info().state == "failed"
    for number, snapshot in enumerate(acknowledged):
        with Sandbox.create(snapshot=snapshot) as copy:
            assert remember(copy) == ([str(each) for each in range(number + 1)],) * 2


if not HOME.exists():
    HOME.mkdir()
    (HOME / "hutch.toml").write_text(SETTINGS)
    os.sync()
os.environ["HUTCH_HOME"] = str(HOME)
subprocess.run([HUTCH, "serve", "--detach"], check=True)
{"before": before, "after": after}[sys.argv[1]](*sys.argv[2:])
