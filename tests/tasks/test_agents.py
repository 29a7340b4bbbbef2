"""The real CLIs, from npm, against a scripted model."""

import json
from itertools import repeat

import pytest
from support.daemon import eventually
from support.models import INPUT_TOKENS, OUTPUT_TOKENS
from support.programs import from_npm
from support.tasks import GATE, events, let_go, lose, outcome, output, submit, until_output

from hutch import Images, InvalidError, Secrets, Task
from hutch.host.config import Tasks
from hutch.models.manifest import Agent
from hutch.tasks.agents.adapters import adapter_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
KEY, HOST = "sk-made-up-key-0123456789", "https://model.example.com"
PROMPT = "-- Write $HOME's `name`; café.\n"
PRICES = {"input": 10, "output": 100}


def start(kind, agent=None, **fields):
    base_url = HOST + "/v1" * (kind == "codex")
    return Task.submit({"agent": {"kind": kind, "prompt": PROMPT, "base_url": base_url} | (agent or {}), **fields})


@pytest.fixture(params=["claude", "codex"])
def kind(request, world, daemon):
    """Its package is in the tests' registry, and its key is a secret."""
    adapter = adapter_for(Agent(kind=request.param, prompt="x"))
    package, version, _ = adapter.package(getattr(Tasks(), f"{request.param}_version"), musl=False)
    if not (directory := world.site.directory / "registry" / package).exists():
        directory.mkdir(parents=True)
        (directory / "tarball").symlink_to((fetched := from_npm(package, version)) / "tarball")
        published = json.loads((fetched / "version.json").read_text())["dist"]
        published["tarball"] = f"https://npm.example.com/files/registry/{package}/tarball"
        (directory / version).write_text(json.dumps({"dist": published}))
    with pytest.raises(InvalidError, match=f"hutch secret set {adapter.keys[0]}"):
        start(request.param, {"base_url": None})
    Secrets().set(adapter.keys[0], KEY, hosts=["model.example.com"])
    return request.param


@pytest.mark.heavy
def test_an_agent(kind, daemon, world):
    """One test for each, since putting its CLI onto an image takes longer than all the rest."""
    model = world.site.model
    for check in (works_and_survives, keeps_to_its_limits, waits_out_a_rate_limit):
        check(kind, daemon, model)
    assert len([image for image in Images().list() if image.name.startswith(f"hutch-{kind}:")]) == 1


def works_and_survives(kind, daemon, model):
    look = "(id -un; env | grep -c made-up-key; curl -sm 3 https://a.example.com/hello || echo closed) >seen"
    model.play([look, GATE, "echo last >>seen"])
    task = start(
        kind, {"model": "gpt-6-astra" if kind == "codex" else "claude-sonnet-4-5"}, lifecycle={"checkpoint_every": 1}
    )
    eventually(lambda: "/tmp/go" in output(task) or task.info().ended, 200)
    assert (task.info().attempts[0].tool, task.last_seen.error) == (
        {"claude": "Bash", "codex": "command_execution"}[kind],
        None,
    )
    daemon.restart()
    assert eventually(lambda: task.info().attempts[0].turns == 2)
    if kind == "claude":  # Codex gives up waiting for a command after ten seconds.
        taken = len(events(task, "checkpoint"))
        eventually(lambda: len(events(task, "checkpoint")) > taken, 60)
        lose(daemon, task)
        eventually(lambda: events(task, "resumed") and task.info().attempts[0].state == "running")
    let_go(task)
    assert (outcome(task), task.artifact().splitlines()[-4:]) == (
        ("completed", None),
        [b"+user", b"+0", b"+closed", b"+last"],
    )
    (attempt,) = task.last_seen.attempts
    assert (attempt.turns, attempt.tool, output(task).endswith("All done.\n")) == (4, None, True)
    assert (attempt.input_tokens, attempt.output_tokens) == (4 * INPUT_TOKENS, 4 * OUTPUT_TOKENS)
    assert attempt.cost == (pytest.approx(1.26) if kind == "claude" else None)
    headers, body = model.requests[0]
    assert (KEY in str(headers), json.dumps(PROMPT.strip())[1:-1] in json.dumps(body)) == (True, True)
    raw = b"".join(entry.data for entry in task.logs(streams=["agent"]))
    assert all(json.loads(line)["type"] for line in raw.splitlines())


def keeps_to_its_limits(kind, daemon, model):
    limits = [({"max_turns": 2}, "max_turns"), ({"max_cost": 1.5, "prices": PRICES}, "max_cost")]
    for agent, failure in limits + [({"max_cost": 0.5, "model": "claude-sonnet-4-5"}, "max_cost")] * (kind == "claude"):
        model.play(repeat("echo x >>a; sleep 0.3", 50))
        task = start(kind, agent)
        assert (outcome(task), events(task, "installing")) == (("failed", failure), [])
        assert (2 <= task.last_seen.attempts[0].turns <= 3, b"+x\n" in task.artifact()) == (True, True)
    model.play(repeat(400, 50))
    assert outcome(task := start(kind)) == ("failed", "agent")
    assert "scripted 400" in task.last_seen.error


def waits_out_a_rate_limit(kind, daemon, model):
    model.play(repeat(429, 100))
    limited = start(kind)
    until_output(limited, "429", 5) if kind == "claude" else limited.wait()
    held = start(kind)
    assert eventually(lambda: held.info().waiting) == "model.example.com keeps answering 429."
    model.play([])
    assert (outcome(submit("true")), outcome(held)) == (("completed", None),) * 2
    assert outcome(limited) == (("completed", None) if kind == "claude" else ("failed", "agent"))


def test_a_package_that_is_not_the_published_one_is_refused(own_daemon, world):
    package, version, _ = adapter_for(Agent(kind="claude", prompt="x")).package("0.1", musl=False)
    (directory := world.site.directory / "forged" / package).mkdir(parents=True)
    published = {"tarball": "https://npm.example.com/hello", "integrity": "sha512-AAAA"}
    (directory / version).write_text(json.dumps({"dist": published}))
    settings = (
        'claude_version = "0.1"\nnpm_registry = "https://npm.example.com/files/forged"\nretries.provision.first = 0.05'
    )
    own_daemon(f"[pool]\nsize = 0\n[tasks]\n{settings}\n{world.settings()}", world=world)
    assert (outcome(task := start("claude")), len(events(task, "retry"))) == (("failed", "provisioning"), 1)
    assert "does not have the checksum" in task.last_seen.error
