import json
import signal

import pexpect
import pytest
from support.daemon import HUTCH
from support.forge import commit, git

from hutch import Task

pytestmark = pytest.mark.slow


def test_flags_alone_take_a_repository_to_a_patch(daemon, tmp_path):
    commit(tmp_path, {"file": "one\n"})
    (tmp_path / "hutch-results").symlink_to("/tmp")
    assert "hutch-results is a link" in daemon.cli("task", "run", "--", "true", cwd=tmp_path).stderr
    (tmp_path / "hutch-results").unlink()
    flags = ["--repo", ".", "--id", "flags", "--verify", "grep -q two file", "--artifact", "*.txt", "-e", "WORD=two"]
    done = daemon.cli("task", "run", *flags, "--", "sh", "-c", "echo $WORD | tee -a file made.txt", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (0, "two\n")
    assert "hutch: git apply hutch-results/flags/changes.patch\n" in done.stderr
    assert (git(tmp_path, "status", "-s"), (tmp_path / "hutch-results/flags/made.txt").read_text()) == ("", "two\n")
    git(tmp_path, "apply", input=daemon.cli("task", "artifacts", "flags", "changes.patch", text=False).stdout)
    assert (tmp_path / "file").read_text() == "one\ntwo\n"


def test_the_other_actions(daemon, tmp_path):
    manifest = "metadata: {id: job}\nagent: {kind: command, command: echo out; echo err >&2; exit 7}"
    done = daemon.cli("task", "run", "-", "--json", "--out", tmp_path, input=manifest)
    assert (done.returncode, json.loads(done.stdout)["state"], (tmp_path / "changes.patch").read_text()) == (
        7,
        "failed",
        "",
    )
    assert daemon.cli("task", "ls", "--state", "failed").stdout.splitlines()[1].split()[:3] == ["job", "-", "failed"]
    assert "exited with code 7" in daemon.cli("task", "get", "job").stdout
    logs = daemon.cli("task", "logs", "-f", "job")
    assert (logs.stdout, "\nerr\n" in logs.stderr) == ("out\n", True)
    assert daemon.cli("task", "wait", daemon.cli("task", "retry", "job").stdout.strip()).returncode == 7
    sleeper = daemon.cli("task", "submit", "--", "sleep", "600").stdout.strip()
    assert daemon.cli("task", "cancel", sleeper).stdout == "cancelled\n"
    assert daemon.cli("task", "rm", "job", sleeper).returncode == 0
    assert daemon.report("task", "ls")[0]["retry_of"] == "job"
    for words, message in (
        (["run"], "give a manifest"),
        (["run", "a.yaml", "--cpus", "1"], "not both"),
        (["get", "job"], "no task"),
    ):
        done = daemon.cli("task", *words)
        assert (done.returncode, message in done.stderr) == (125, True)


def test_a_terminal_shows_progress_and_is_safe_from_the_output(daemon, tmp_path):
    command = [
        *daemon.prefix,
        HUTCH,
        "task",
        "run",
        "--",
        "sh",
        "-c",
        r"printf '\033]0;title\a\033[31mred\n'; sleep 600",
    ]
    with pexpect.spawn(command[0], command[1:], env=daemon.env, cwd=tmp_path) as terminal:
        terminal.expect_exact(b"\\x1b]0;title\\x07\x1b[31mred")
        terminal.expect(rb"running, \d+s")
        terminal.kill(signal.SIGINT)
        terminal.expect("The task goes on")
    assert Task.list()[0].last_seen.state == "running"
