"""Provokes the situation of each runbook, follows its commands as they are written, and times the recovery."""

import contextlib
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

from hutch import Pools, Sandbox, Task

from . import runtime
from .daemon import HUTCH, Daemon, eventually
from .disks import filled, small_disk
from .forge import commit
from .monitoring import metrics_of
from .pages import ROOT
from .tasks import GATE, events, let_go, outcome, submit, until_output

SETTINGS = f"""
[pool]
size = 0
spares = 0
[capacity]
disk_reserve = "100M"
[pressure]
check_every = 0.2
emergency_after = "1h"
[tasks]
circuit_wait = 0.1
timeouts = {{grace = 0.1, no_output = {runtime.PACE}, health_check = 0.2}}
retries.git = {{attempts = 1}}
"""


class Drills:
    """Each is a generator. It yields a sign of the trouble that the runbook must show, and then a test of recovery.

    Between the two it ends whatever cause lies outside Hutch, as the runbook's reader would.
    """

    def __init__(self, daemon, site, disk):
        self._daemon, self._site, self._disk, self._variables = daemon, site, disk, {}
        commit(site.forge.directory / "drill", {"file": "x\n"})
        self._clone = {"repository": {"url": site.forge.url("drill")}}

    def follow(self, page):
        """Seconds from the first command of the runbook until Hutch has recovered."""
        find, recover = re.findall("```sh\n(.*?)```", page.read_text(), re.DOTALL)
        with contextlib.closing(getattr(self, page.stem.replace("-", "_"))()) as drill:
            sign, began = next(drill), time.monotonic()
            said = self._run(f'{find}\necho; echo "$TASK"')
            assert re.search(sign, said), f"{page.name} does not show {sign!r}:\n{said}"
            self._variables["TASK"], recovered = said.splitlines()[-1], next(drill)
            self._run(f"set -e\n{recover}")
            eventually(recovered)
        seconds = time.monotonic() - began
        self._daemon.destroy_all()
        return seconds

    def high_failure_rate(self):
        with self._git_server(503):
            task = submit("true", **self._clone)
            assert outcome(task) == ("failed", "staging")
            assert self._metric('tasks_completed_total{status="failure"}')
            yield "returned error: 503"
        yield lambda: Task.get(task.info().retried_as).info().state == "completed"

    def stuck_in_staging(self):
        with self._git_server(30.0 * runtime.PACE):
            task = submit("true", **self._clone)
            eventually(lambda: [each.last_seen.state for each in Sandbox.list()] == ["running"])
            assert self._metric('task_stage_oldest_seconds{stage="staging"}')
            yield "task-role=clone"
        yield lambda: Task.get(task.info().retried_as).info().state == "completed"

    def provisioning_failures(self):
        with self._no_new_machines():
            self._daemon.http.post("/sandboxes")
            assert self._metric('sandbox_provision_duration_seconds_count{status="failure"}')
            yield "Operation not permitted"
        yield Sandbox.create

    def pool_empty(self):
        with self._no_new_machines():
            Pools().set("base", 1)
            eventually(lambda: Pools().list()[0].error)
            assert self._metric("sandbox_pools_empty")
            yield "Operation not permitted"
        yield lambda: not self._metric("sandbox_pools_empty") and Pools().set("base", 0)

    def hung_task(self):
        (awaited := self._site.directory / "awaited").unlink(missing_ok=True)
        task = submit("curl -sf https://a.example.com/files/awaited || sleep 600", sandbox={"network": "public"})
        eventually(lambda: events(task, "hang"))
        assert self._metric('hangs_detected_total{hang_type="no_output"}')
        yield r"(?s)had no output.* sleep 600\n"
        awaited.write_text("here")
        yield lambda: Task.get(task.info().retried_as).info().state == "completed"

    def daemon_crash(self):
        until_output(task := submit(f"echo up; {GATE}"), "up")
        self._daemon.kill()
        yield "task running"
        yield lambda: let_go(task) or outcome(task) == ("completed", None)

    def storage_full(self):
        (sandbox := Sandbox.create()).run("head -c 100M /dev/urandom >large")
        self._variables["SNAPSHOT"] = sandbox.snapshot("large").id
        sandbox.destroy()
        with self._leaving(0.03):
            eventually(lambda: self._metric("storage_usage_percent") > 95)
            yield r"(?s)level +(critical|emergency).*large"
            yield Sandbox.create

    def artifact_failures(self):
        until_output(task := submit("echo work >result; echo up; until [ -e /dev/shm/go ]; do sleep 0.05; done"), "up")
        (sandbox,) = Sandbox.list()
        with filled(self._disk, 50 << 20):
            sandbox.files.write("/dev/shm/go", "")
            assert outcome(task) == ("failed_preserved", "collection")
            assert self._metric('artifact_collection_duration_seconds_count{status="failure"}')
            yield "disk is full"
        yield lambda: task.info().state == "completed" and task.artifact().endswith(b"+work\n")

    def error_budget(self):
        assert outcome(submit("false")) == ("failed", "agent")
        assert self._metric('slo_budget_burnt_ratio{period="1h",slo="tasks"}') > 0.1
        yield "reliability fixes only"
        yield lambda: outcome(submit("true")) == ("completed", None)

    def _run(self, script):
        env = self._daemon.env | self._variables | {"PATH": f"{Path(HUTCH).parent}:{self._daemon.env['PATH']}"}
        command = [*self._daemon.prefix, "bash", "-c", script]
        done = subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60 * runtime.PATIENCE,
        )
        assert done.returncode == 0 and "--help`" not in done.stdout, done.stdout
        return done.stdout

    def _metric(self, series):
        return metrics_of(self._daemon)[f"hutch_{series}"]

    def _leaving(self, share):
        status = os.statvfs(self._disk)
        return filled(self._disk, int(share * status.f_blocks * status.f_frsize))

    @contextlib.contextmanager
    def _git_server(self, mood):
        self._site.forge.mood = lambda: mood
        try:
            yield
        finally:
            self._site.forge.mood = lambda: None

    @contextlib.contextmanager
    def _no_new_machines(self):
        subprocess.run(["chattr", "+i", machines := self._daemon.home / "machines"], check=True)
        try:
            yield
        finally:
            subprocess.run(["chattr", "-i", machines], check=True)


def run_drills(world):
    """Gives each runbook's name, and its seconds to recover."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch, small_disk(Path(scratch), "3G") as disk:
        daemon = Daemon(SETTINGS + world.settings(), disk, world)
        os.environ["HUTCH_HOME"] = str(daemon.home)
        daemon.start()
        try:
            drills = Drills(daemon, world.site, disk)
            for page in sorted((ROOT / "docs/runbooks").glob("*.md")):
                yield page.stem, drills.follow(page)
        finally:
            daemon.close()
