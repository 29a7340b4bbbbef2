"""With Debian's Prometheus."""

import json
import re
import shutil
import socket
import subprocess

import httpx
import pytest
import yaml
from support.daemon import eventually
from support.monitoring import metrics_of
from support.pages import ROOT
from support.programs import debian_program, running, with_debians_libc
from support.tasks import outcome, submit
from support.team import Member

from hutch import Sandbox

pytestmark = pytest.mark.slow
DEPLOY = ROOT / "deploy"
RULES = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"][0]["rules"]
ENDED = 'hutch_tasks_completed_total{status="%s"}'
BURNT = 'hutch_slo_budget_burnt_ratio{period="%s"}'
TIMED_OUT = 'hutch_tasks_failed_total{stage="staging",reason="timeout"}'
# For each alert, series that fire it and series that come close. Each has a value for each of 10 minutes.
CASES = [
    ("HighTaskFailureRate", {ENDED % "failure": ("0+11x10", "0+9x10"), ENDED % "success": ("0+89x10", "0+91x10")}),
    ("CriticalTaskFailureRate", {ENDED % "failure": ("0+26x10", "0+24x10"), ENDED % "success": ("0+74x10", "0+76x10")}),
    ("TaskStuckInStaging", {'hutch_task_stage_oldest_seconds{stage="staging"}': ("901x10", "899x10")}),
    ("TaskStuckInStaging", {TIMED_OUT: ("0x8 1 1", "1x10")}),
    ("ProvisioningFailures", {'hutch_sandbox_provision_duration_seconds_count{status="failure"}': ("0x8 1 1", "1x10")}),
    ("ProvisioningFailures", {"hutch_runtime_circuits_open": ("1x10", "0x10")}),
    ("ArtifactFailures", {'hutch_artifact_collection_duration_seconds_count{status="failure"}': ("0x8 1 1", "1x10")}),
    ("TaskHang", {"hutch_hangs_detected_total": ("0x8 1 1", "0 1x9")}),
    ("StorageAlmostFull", {"hutch_storage_usage_percent": ("86x10", "84x10")}),
    ("StorageCritical", {"hutch_storage_usage_percent": ("96x10", "94x10")}),
    ("PoolEmpty", {"hutch_sandbox_pools_empty": ("1x10", "1x10"), "hutch_drained": ("0x10", "1x10")}),
    ("PoolEmpty", {"hutch_sandbox_pools_empty": ("0x4 1x5", "0x6 1x3")}),
    ("DaemonDown", {'up{job="hutch"}': ("0x10", "1x9 0")}),
    ("ErrorBudgetFastBurn", {BURNT % "1h": ("0.11x10", "0.09x10")}),
    ("ErrorBudgetBurn", {BURNT % "6h": ("0.26x10", "0.24x10")}),
    ("ErrorBudgetSlowBurn", {BURNT % "3d": ("0.51x10", "0.49x10")}),
]


def promtool(*arguments, **options):
    command = [*with_debians_libc(debian_program("promtool", "usr/bin/promtool")), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires_just_when_it_should_and_has_a_runbook(tmp_path):
    assert {f"Hutch{name}" for name, _ in CASES} == {rule["alert"] for rule in RULES}
    linked = {rule["annotations"]["runbook_url"].rpartition("/")[2] for rule in RULES}
    assert linked == {page.name for page in (ROOT / "docs/runbooks").iterdir()}
    tests = [
        {
            "name": f"{name} {'is quiet' if quiet else 'fires'}",
            "interval": "1m",
            "input_series": [{"series": each, "values": values[quiet]} for each, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="Hutch{name}", alertstate="firing"}})',
                    "eval_time": "10m",
                    "exp_samples": [] if quiet else [{"labels": "{}", "value": 1}],
                }
            ],
        }
        for name, series in CASES
        for quiet in (0, 1)
    ]
    (tmp_path / "tests.yml").write_text(yaml.dump({"rule_files": [str(DEPLOY / "alerts.yml")], "tests": tests}))
    promtool("test", "rules", tmp_path / "tests.yml")


def test_prometheus_scrapes_the_daemon_and_every_query_finds_its_series(daemon, tmp_path):
    before, reader = metrics_of(daemon), Member(daemon, "read-only", "default")
    (sandbox := Sandbox.create()).run("true")
    sandbox.snapshot()
    assert [outcome(submit(command))[0] for command in ("true", "false")] == ["completed", "failed"]
    after = metrics_of(daemon)
    grown = {name.removeprefix("hutch_"): value - before.get(name, 0) for name, value in after.items()}
    assert grown.items() >= {
        ("tasks_submitted_total", 2),
        ('tasks_completed_total{status="success"}', 1),
        ('tasks_failed_total{reason="agent",stage="running"}', 1),
        ('task_stage_duration_seconds_count{stage="running"}', 2),
        ('create_phase_seconds_count{phase="claim"}', 3),
        ('create_phase_seconds_count{phase="first_result"}', 3),
        ("snapshot_size_bytes_count", 1),
        ("sandboxes_active", 1),
    }
    assert sandbox.id not in str(after)
    promtool("check", "metrics", input=reader.http.get("/metrics").text)

    shutil.copy(DEPLOY / "alerts.yml", tmp_path)
    (tmp_path / "hutch-token").write_text(reader.token)
    settings = (DEPLOY / "prometheus.yml").read_text().replace("15s", "1s").replace("127.0.0.1:8122", reader.url[7:])
    (tmp_path / "prometheus.yml").write_text(settings)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        *with_debians_libc(debian_program("prometheus", "usr/bin/prometheus")),
        f"--web.listen-address={address}",
    ]
    command += [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    client = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False)

    def ask(query):
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        try:
            reply = client.get("/query", params={"query": query})
        except httpx.ConnectError:
            return None
        return reply.status_code != 503 and reply.raise_for_status().json()["data"]["result"]

    with running(command, tmp_path / "log"):
        eventually(lambda: ask('count_over_time(up{job="hutch"}[1m]) > 1 and up == 1'), 40)
        panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
        for query in (target["expr"] for panel in panels for target in panel["targets"]):
            assert ask(query), query
        for selector in (each[0] for rule in RULES for each in re.finditer(r"\b(hutch_\w+|up)({.*?})?", rule["expr"])):
            assert ask(selector), selector
        loaded = eventually(
            lambda: [r for r in client.get("/rules").json()["data"]["groups"][0]["rules"] if r["health"] == "ok"]
        )
        assert len(loaded) == len(RULES)
