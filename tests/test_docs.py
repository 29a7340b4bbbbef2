"""The examples, and the code in the docs, do what they say."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from support import runtime
from support.daemon import HUTCH
from support.pages import ROOT, first_block

from hutch.cli.main import COMMANDS
from hutch.host.config import Config


def python(daemon, *arguments):
    return subprocess.run([sys.executable, *arguments], env=daemon.env, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.slow
def test_the_readmes_program(daemon):
    assert python(daemon, "-c", first_block("README.md", "python")).stdout == "42\n\n"


def test_the_readmes_task(daemon, tmp_path):
    assert "task run examples/task.yaml" in first_block("README.md", "sh")
    done = daemon.cli("task", "run", ROOT / "examples/task.yaml", "--out", tmp_path)
    assert (done.returncode, done.stdout) == (0, "2 + 2 is 4\n")
    assert (tmp_path / "changes.patch").read_text().endswith("+def add(a, b): return a + b\n")


def test_the_task_pages_program(daemon):
    assert python(daemon, "-c", first_block("docs/tasks.md", "python")).stdout == "hello\ncompleted 0 True\n"


def test_the_http_pages_commands(daemon):
    script = first_block("docs/http.md", "sh").replace("/var/lib/hutch", str(daemon.home))
    script = script.replace("http://127.0.0.1:8122", daemon.status()["url"])
    assert '"stdout": "Python 3.' in subprocess.check_output(["bash", "-ec", script], env=daemon.env, text=True)


@pytest.mark.slow
def test_the_snapshot_pages_commands(daemon):
    env = daemon.env | {"PATH": f"{Path(HUTCH).parent}:{daemon.env['PATH']}"}
    done = subprocess.run(
        ["bash", "-ec", first_block("docs/snapshots.md", "sh")], env=env, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("fork of box")) == (0, 3)
    assert daemon.cli("exec", "box", "cat", "notes").stdout == "one\n"
    undo = done.stderr.partition("To undo this: hutch ")[2].split()
    assert (daemon.cli(*undo).returncode, daemon.cli("exec", "box", "cat", "notes").stdout) == (0, "one\ntwo\n")


def test_the_documented_settings_are_the_defaults():
    assert (
        Config.model_validate(tomllib.loads(first_block("docs/configuration.md", "toml"))).model_dump()
        == Config().model_dump()
    )


def test_every_command_is_documented():
    assert set(re.findall(r"^\| `([a-z0-9]+)", (ROOT / "docs/cli.md").read_text(), re.MULTILINE)) == set(COMMANDS)


def test_run_project_tests(daemon, tmp_path):
    (tmp_path / "test_it.py").write_text("import unittest\nclass T(unittest.TestCase):\n  def test(self): self.fail()")
    done = python(daemon, "examples/run_project_tests.py", tmp_path)
    assert done.returncode == 1
    assert "FAILED (failures=1)" in done.stdout


@pytest.mark.slow
def test_judge_in_parallel(daemon):
    verdicts = python(daemon, "examples/judge_in_parallel.py", f"{5 * runtime.PACE}s").stdout.splitlines()
    assert verdicts == ["right: passed", "wrong: failed", "endless: timed out", "greedy: out of memory"]


def test_come_back_later(daemon):
    first, second = (python(daemon, "examples/come_back_later.py").stdout for _ in range(2))
    assert first.startswith("visit 1,")
    assert second == first.replace("visit 1", "visit 2")
