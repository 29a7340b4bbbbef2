"""Short ways of submitting a task and looking at it."""

from hutch import Sandbox, Task

from . import runtime
from .daemon import eventually, kill_and_wait

QUICK = """
[tasks.retries]
git.first = 0.05
provision.first = 0.05
reach = {attempts = 1, first = 0.05}
artifacts.first = 0.05
storage.first = 0.1
webhook.first = 0.05
"""
# Lets a test say when an agent goes on.
GATE = "until [ -e /tmp/go ]; do sleep 0.05; done; rm /tmp/go"


def submit(command, **fields):
    return Task.submit({"agent": {"kind": "command", "command": command}, **fields})


def run(command, **fields):
    (task := submit(command, **fields)).wait(100 * runtime.PATIENCE)
    return task


def outcome(task):
    try:
        info = task.wait(100 * runtime.PATIENCE)
    finally:
        print(*(f"{entry.occurred_at:%M:%S} {entry.label}: {entry.text:.200}" for entry in task.events()), sep="\n")
    return info.state, info.failure


def output(task, **options):
    return b"".join(entry.data for entry in task.logs(streams=["stdout"], follow=False, **options)).decode()


def events(task, type):
    return [entry.text for entry in task.events() if entry.label == type]


def until_output(task, text, times=1):
    eventually(lambda: output(task).count(text) >= times, 60)


def sandbox_of(task, attempt=1):
    return Sandbox.get(task.info().attempts[attempt - 1].sandbox)


def let_go(task, attempt=1):
    sandbox_of(task, attempt).files.write("/tmp/go", "", user="user")


def lose(daemon, task, attempt=1):
    kill_and_wait(daemon.manifest_of(sandbox_of(task, attempt))["instance"]["pid"])
