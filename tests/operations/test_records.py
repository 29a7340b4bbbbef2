"""Traces, logs and objectives."""

import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter

import pytest
from support import runtime
from support.daemon import eventually
from support.monitoring import Collector, log_of
from support.tasks import GATE, let_go, outcome, submit, until_output

from hutch import Secrets
from hutch.models.manifest import Agent
from hutch.models.tasks import AttemptInfo
from hutch.operations import slos
from hutch.store.backlog import Backlog
from hutch.store.database import Database
from hutch.tasks.agents.adapters import adapter_for
from hutch.telemetry.traces import Traces, id_of

NO_POOL = "[pool]\nsize = 0\nspares = 0\n"


@pytest.fixture
def collector():
    with Collector() as server:
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_task_is_one_trace_through_a_crash_and_a_collector_that_is_away(own_daemon, collector):
    daemon = own_daemon(f'{NO_POOL}[tracing]\nendpoint = "{collector.url}"\nheaders.x-key = "made-up-header"\n')
    Secrets().set("KEY", "made-up-value-0123", hosts=["a.example.com"])
    collector.away = True
    sandbox = {"secrets": ["KEY"], "env": {"A": "made-up-variable"}}
    task = submit(f"echo up >a; echo up; {GATE}", setup="true", verify="echo $A; false", sandbox=sandbox)
    until_output(task, "up")
    daemon.restart()
    collector.away = False
    let_go(task)
    assert outcome(task) == ("failed", "verify")
    eventually(lambda: any(span.name == "task" for span in collector.of(task)))
    names = {span.span_id: span.name for span in collector.of(task)}
    assert Counter((names.get(span.parent_span_id), span.name) for span in collector.of(task)) == Counter(
        [
            (None, "task"),
            *(("task", stage) for stage in ("pending", "staging", "provisioning", "ready", "running", "completing")),
            *(("provisioning", name) for name in ("sandbox_provision", "setup")),
            *(("running", name) for name in ("agent", "artifact_collect", "verify")),
        ]
    )
    assert ({span.name for span in collector.of(task) if span.status.message}, collector.keys) == (
        {"verify", "task"},
        {"made-up-header"},
    )

    token = (daemon.home / "token").read_text().strip()
    (daemon.home / "tasks").rename(daemon.home / "aside")
    daemon.http.post("/tasks", json={"agent": {"kind": "command", "command": "true"}})
    (daemon.home / "aside").rename(daemon.home / "tasks")
    own = [line for line in log_of(daemon) if line.get("trace") == task.last_seen.trace]
    assert {(line["event"], line["task"]) for line in own} > {
        (f"task {state}", task.id) for state in ("running", "failed")
    }
    assert task.last_seen.sandbox in {line.get("sandbox") for line in own}
    assert not [text for text in ("made-up", token) if text in f"{log_of(daemon)} {collector.spans}"]

    found = {slo["name"]: (slo["good"], slo["bad"]) for slo in daemon.report("slo")}
    assert (
        found.items()
        >= {
            "tasks": (0, 1),
            "tasks_by_hutch": (0, 0),
            "submission": (1, 1),
            "provisions": (1, 0),
            "recoveries": (1, 0),
        }.items()
    )
    assert 0 < found["uptime"][1] < 60 * runtime.PATIENCE


def test_sampling_keeps_or_drops_a_trace_whole_and_off_is_the_default(tmp_path, collector):
    async def send(endpoint):
        traces = Traces(tmp_path / "spans", endpoint, {}, 0.25, "node")
        for trace in range(200):
            for span in range(2):
                traces.span("a", (id_of(trace, size=16), id_of(trace, span), None), (1, 2), {})
        await traces.deliver()

    asyncio.run(send(None))
    assert (collector.spans, (tmp_path / "spans").read_bytes()) == ({}, b"")
    asyncio.run(send(collector.url))
    sizes = Counter(span.trace_id for span in collector.spans.values())
    assert (set(sizes.values()), 30 < len(sizes) < 70) == ({2}, True)


def test_each_turn_of_an_agent_is_reported_once_with_its_tokens():
    def reply(number):
        message = {"id": number, "content": [], "usage": {"input_tokens": 10 * number, "output_tokens": number}}
        return json.dumps({"type": "assistant", "message": message}).encode() + b"\n"

    turns, transcript = [], adapter_for(Agent(kind="claude", prompt="x")).transcript(AttemptInfo(1))
    transcript.feed(1, reply(1) + reply(2), 100)  # As when a new daemon replays the log.
    transcript.on_turn = lambda *turn: turns.append(turn)
    transcript.feed(1, reply(2) + reply(3), 105)
    transcript.end_turn(107)
    assert turns == [(2, (100, 105), (20, 2)), (3, (105, 107), (30, 3))]


def test_budgets_and_burn_rates(tmp_path):
    async def report():
        backlog, now = Backlog(tmp_path / "backlog", database := Database(tmp_path / "db"), "node"), time.time()
        for days, good, bad in ((8, 0, 500), (5, 800, 10), (2, 80, 10), (0, 90, 10)):
            backlog.tally("tasks", good, bad, now - days * 86400)
        backlog.tally("uptime", 100, 1296)
        undelivered = (tmp_path / "backlog").read_bytes()
        await backlog.deliver()
        (tmp_path / "backlog").write_bytes(undelivered + b'\n{"torn')  # As if it had died just after the delivery.
        await (again := Backlog(tmp_path / "backlog", database, "node")).open()
        await again.deliver()
        return {slo.name: slo for slo in await slos.report(database, {"clones": 0.5})}

    tasks, uptime, clones = map(asyncio.run(report()).get, ("tasks", "uptime", "clones"))
    assert (tasks.attained, tasks.budget_left, tasks.advice) == (0.97, pytest.approx(0.4), "careful")
    assert (tasks.burn_rate["1h"], tasks.burnt) == (2, {"1h": 0.2, "6h": 0.2, "3d": 0.4})
    assert (uptime.budget_left, clones.target, clones.attained, clones.budget_left) == (0.9, 0.5, None, 1)


@pytest.mark.slow
def test_the_log_is_rotated_and_what_is_old_goes(own_daemon):
    daemon = own_daemon(f"{NO_POOL}[logs]\nrotate_at = 1000\nkeep_audit = 0.5\n[pressure]\ncheck_every = 0.05\n")
    (old := daemon.home / "daemon.log.20200101T000000Z").write_text("{}\n")
    os.utime(old, (0, 0))
    assert [each["name"] for each in daemon.report("gc", "--dry-run") if each["kind"] == "log"] == [old.name]
    for _ in range(20):
        daemon.http.delete("/drain")
    eventually(lambda: not old.exists())
    daemon.http.delete("/drain")
    assert Counter(line["event"] for line in log_of(daemon))["no longer drained"] == 21
    assert len(list(daemon.home.glob("daemon.log.*"))) >= 1
    eventually(lambda: not daemon.http.get("/audit").json()["entries"])


def test_no_token_or_password_reaches_the_log_by_accident():
    program = """
import logging; from hutch.telemetry import logs
logs.configure()
logs.log.warning("a", error="at https://ada:made-up@example.com/x with hutch_" + "made-up" * 7)
logging.getLogger("library").error("b e2b_%s", "0a" * 49)
"""
    lines = map(json.loads, subprocess.run([sys.executable, "-c", program], capture_output=True).stderr.splitlines())
    assert [(line["event"], line.get("error")) for line in lines] == [
        ("a", "at https://***@example.com/x with ***"),
        ("b ***", None),
    ]
