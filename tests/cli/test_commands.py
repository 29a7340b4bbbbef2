import os
import signal
import subprocess
import sys

import pytest
from support.daemon import HUTCH, eventually

from hutch import Sandbox


def test_run_copies_in_streams_fetches_and_exits_with_the_commands_code(daemon, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/input").write_text("in")
    script = "cat input; echo err >&2; mkdir -p a/b; echo 1 >a/b/c; echo 2 >/tmp/d; exit 9"
    outputs = ["--out", "a/b", "--out", "/tmp/d", "--out", "input:renamed"]
    done = daemon.cli("run", "--copy", "project", *outputs, "--", "sh", "-c", script, cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr) == (9, "in", "err\n")
    assert [(tmp_path / name).read_text() for name in ("a/b/c", "d", "renamed")] == ["1\n", "2\n", "in"]
    assert daemon.report("ls") == []


def test_one_output_cannot_redirect_the_next(daemon, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (here := tmp_path / "here").mkdir()
    script = f"mkdir -p a {outside}; echo evil >{outside}/file; ln -s {outside} a/link"
    done = daemon.cli("run", "--out", "a", "--out", "a/link/file", "sh", "-c", script, cwd=here)
    assert (done.returncode, list(outside.iterdir())) == (125, [])


@pytest.mark.slow
def test_exec_follows_dockers_habits(daemon, sandbox):
    data = os.urandom(3 << 20)
    assert daemon.cli("exec", "-i", sandbox.id, "cat", input=data, text=False).stdout == data
    assert daemon.cli("exec", sandbox.id, "cat", input="not passed on").stdout == ""
    options = ["-e", "A=1", "-e", "MINE", "-w", "/tmp", sandbox.id[:5], "-u", "user", "--"]
    done = daemon.cli("exec", *options, "sh", "-c", 'echo $A $MINE $PWD $USER "$@"', "-", "--", "-e", env={"MINE": "2"})
    assert done.stdout == "1 2 /tmp user -- -e\n"
    assert daemon.cli("exec", "-t", sandbox.id, "test", "-t", "1").returncode == 0
    assert daemon.cli("exec", "-it", sandbox.id, "wc", "-c", input="abc", timeout=20).stdout.endswith("3\n")
    assert daemon.cli("exec", sandbox.id, "absent").returncode == 127
    assert daemon.cli("exec", "--timeout", "100ms", sandbox.id, "sleep", "60").returncode == 124
    assert daemon.cli("shell", sandbox.id, input="echo $((1+1))").stdout == "2\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["exec", "absent", "true"], "There is no sandbox 'absent'"),
        (["exec", "absent"], "give a sandbox and a command"),
        (["run", "--memory", "much", "true"], "not a size"),
        (["run", "--copy", "/nonexistent", "true"], "No such file"),
        (["run", "--bogus", "true"], "--bogus"),
        (["create", "--tag", "bare"], "KEY=VALUE"),
        (["rm"], "give sandboxes"),
        (["rm", ""], "not a name or an id"),
        (["cp", "a", "b"], "exactly one"),
        (["pool", "set", "base"], "--size"),
        (["exce"], "Did you mean 'exec'"),
    ],
)
def test_hutchs_own_errors_are_one_line_and_125(daemon, arguments, complaint):
    done = daemon.cli(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert complaint in done.stderr


@pytest.mark.slow
def test_a_sandboxs_life_from_the_command_line(daemon):
    id = daemon.cli("create", "--name", "box", "--tag", "a=b", "-m", "512m", "--ttl", "1h30m").stdout.strip()
    other = daemon.report("create")["id"]
    assert daemon.cli("create", "--name", "box", "--reuse").stdout.strip() == id
    assert daemon.cli("ls", "--tag", "a=b").stdout.splitlines()[1].split()[:3] == [id, "box", "running"]
    assert daemon.report("inspect", "box")["memory"] == 512 << 20
    assert "512M" in daemon.cli("inspect", "box").stdout
    assert daemon.report("extend", "box", "never")["expires_at"] is None
    process = daemon.cli("exec", "-d", "box", "sh", "-c", "echo started; sleep 60").stdout.strip()
    eventually(lambda: daemon.cli("logs", "box").stdout == "started\n")
    assert "running" in daemon.cli("ps", "box").stdout
    daemon.cli("kill", "box", process[:6], "-s", "TERM")
    assert daemon.cli("logs", "-f", "box", process, "--offset", "5").stdout == "ed\n"
    assert daemon.report("ps", "box")[0]["exit_code"] == 143
    assert daemon.report("rm", "--tag", "a=b") == [id]
    assert [event["type"] for event in daemon.report("history", "box")] == ["created", "extended", "destroyed"]
    assert daemon.report("status")["running"] == 1
    assert daemon.report("pool", "set", "base", "--size", "2", "--wait")["ready"] == 2
    assert daemon.cli("rm", "--all").stdout == f"{other}\n"


def test_cp_goes_both_ways(daemon, sandbox, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a:b").write_text("text")
    assert daemon.report("cp", tmp_path / "in", f"{sandbox.id}:/data")["bytes"] == 4
    assert daemon.cli("cp", f"{sandbox.id}:/data/a:b", ".", cwd=tmp_path).returncode == 0
    assert (tmp_path / "a:b").read_text() == "text"


def test_cp_nests_in_a_directory_unless_asked_for_the_contents(daemon, sandbox, tmp_path):
    """So a guest that swaps a file for a directory cannot overwrite what lies beside it."""
    (tmp_path / "Makefile").write_text("mine")
    sandbox.files.write("notes.txt/Makefile", "theirs")
    daemon.cli("cp", f"{sandbox.id}:notes.txt", ".", cwd=tmp_path)
    assert [(tmp_path / name).read_text() for name in ("Makefile", "notes.txt/Makefile")] == ["mine", "theirs"]
    daemon.cli("cp", f"{sandbox.id}:notes.txt/.", ".", cwd=tmp_path)
    assert (tmp_path / "Makefile").read_text() == "theirs"
    for source in ("notes.txt", "notes.txt/."):
        daemon.cli("cp", source, f"{sandbox.id}:/mnt", cwd=tmp_path)
    assert [entry.name for entry in sandbox.files.list("/mnt")] == ["Makefile", "notes.txt"]


def test_run_fetches_into_directories_and_works_as_any_user(daemon, tmp_path):
    (tmp_path / "there").mkdir()
    (tmp_path / "in").write_text("1")
    options = ["-u", "1234", "-w", "/app", "--copy", "in", "--out", "f:new/", "--out", "f:there", "--out", "f:."]
    assert daemon.cli("run", *options, "cp", "/workspace/in", "f", cwd=tmp_path).returncode == 0
    assert [(tmp_path / name).read_text() for name in ("new/f", "there/f", "f")] == ["1"] * 3


@pytest.mark.slow
def test_a_gap_in_the_output_is_an_error(daemon):
    sandbox = Sandbox.create(memory="128M", disk="16M")
    process = sandbox.start("head -c 20M /dev/zero")
    eventually(lambda: process.info().ended_at)
    done = daemon.cli("logs", sandbox.id)
    assert done.returncode == 125
    assert "bytes of output are missing" in done.stderr


def test_a_guests_text_cannot_drive_the_terminal(daemon, sandbox):
    sandbox.run("echo \x1b[2J")
    assert r"\x1b[2J" in daemon.cli("ps", sandbox.id).stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_run_reaches_the_command_and_the_sandbox_goes(daemon, number):
    script = "trap 'echo caught; exit 5' INT TERM; echo ready; while sleep .1; do :; done; wait"
    with subprocess.Popen([HUTCH, "run", "bash", "-c", script], env=daemon.env, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        client.send_signal(number)
        assert (client.stdout.read(), client.wait()) == (b"caught\n", 5)
    assert Sandbox.list() == []


def test_a_closed_pipe_ends_the_command(daemon, sandbox):
    done = subprocess.run(f"{HUTCH} exec {sandbox.id} yes | head -1", shell=True, env=daemon.env, capture_output=True)
    assert (done.stdout, done.stderr) == (b"y\n", b"")
    assert sandbox.process(sandbox.processes()[0].id).wait(10, max_output=0).signal == signal.SIGPIPE


def test_closed_input_is_empty(daemon, sandbox):
    assert (
        subprocess.run(f"{HUTCH} exec -i {sandbox.id} cat <&-", shell=True, env=daemon.env, timeout=20).returncode == 0
    )


def test_running_out_of_memory_is_explained(daemon):
    done = daemon.cli("run", "-m", "128M", "python3", "-c", "b'x' * (1 << 30)")
    assert done.returncode == 137
    assert "memory limit" in done.stderr


def test_the_cli_loads_nothing_slow():
    program = "import sys, hutch.cli.main, hutch.cli.running; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"asyncio", "aiohttp", "rich", "pydantic", "fastapi", "sqlalchemy"} & set(loaded)
