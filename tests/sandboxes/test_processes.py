import hashlib
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually

from hutch import ConflictError, InvalidError, NotFoundError, Sandbox, WaitTimeoutError


@pytest.mark.sample
def test_output_is_exact_bytes_and_an_exit_code_is_a_result(sandbox):
    data = bytes(range(256)) * 20_000
    result = sandbox.run("cat; printf '\\377oops' >&2; exit 3", stdin=data)
    assert (result.exit_code, result.stdout_bytes, result.stderr_bytes) == (3, data, b"\xffoops")
    assert (result.stderr, result.truncated, result.timed_out) == ("\ufffdoops", False, False)


def test_arguments_reach_the_program_as_they_are(sandbox):
    arguments = ["$(id)", "", "a b", "*", os.fsdecode(b"\xff\xfe")]
    result = sandbox.run(["printf", "%s|", *arguments])
    assert result.stdout_bytes == b"$(id)||a b|*|\xff\xfe|"


def test_directory_environment_and_user(daemon):
    sandbox = Sandbox.create(env={"A": "sandbox", "B": "sandbox"})
    assert sandbox.run("pwd; id -u").stdout == "/workspace\n0\n"
    result = sandbox.run("echo $PWD $A $B $HOME $(id -un) >/dev/stdout", cwd="/tmp", env={"B": "own"}, user="user")
    assert result.stdout == "/tmp sandbox own /home/user user\n"
    assert sandbox.run("id -u; id -G", user="1234:adm").stdout == "1234\n4\n"
    with pytest.raises(InvalidError, match="no user 'absent'"):
        sandbox.run("true", user="absent")
    with pytest.raises(FileNotFoundError, match="/workspace/absent"):
        sandbox.run("true", cwd="absent")


@pytest.mark.parametrize("options", [{}, {"user": "user"}, {"pty": True}])
def test_a_process_starts_as_from_a_login(sandbox, options):
    def output(*command):
        return sandbox.start(command, **options).wait().stdout.split()

    names = {line.partition("=")[0] for line in output("env")} - {"TERM"}
    assert names == {"PATH", "LANG", "HOME", "USER", "LOGNAME", "SHELL"}
    assert output("ls", "-1", "/proc/self/fd") == ["0", "1", "2", "3"]  # The last is ls's own.
    assert output("env", "--list-signal-handling", "true") == []
    assert output("sh", "-c", "umask") == ["0022"]


def test_programs_that_cannot_run_give_127_and_126(sandbox):
    sandbox.files.write("plain", "text")
    for command, code in ((["absent"], 127), (["./absent"], 127), ("absent", 127), (["./plain"], 126), (["/tmp"], 126)):
        result = sandbox.run(command)
        assert result.exit_code == code
        assert "".join(command) in result.stderr


@pytest.mark.slow
def test_a_timeout_ends_the_whole_tree_and_frees_its_ports(sandbox):
    script = (
        "(setsid python3 -m http.server 8000 &); until curl -so /dev/null localhost:8000; do :; done; echo up; sleep 60"
    )
    result = sandbox.run(script, timeout=4 * runtime.PACE)
    assert (result.timed_out, result.stdout, result.signal) == (True, "up\n", 9)
    assert sandbox.run("python3 -c \"import socket; socket.create_server(('', 8000))\"").exit_code == 0
    assert sandbox.run(["pgrep", "python3|sleep"]).exit_code == 1


@pytest.mark.slow
def test_a_background_child_holds_nothing_up_and_lives_on(sandbox):
    result = sandbox.run("sleep 60 & (sleep 1; echo later) & echo now", timeout=0.9)
    assert (result.stdout, result.timed_out) == ("now\n", False)
    process = sandbox.process(result.id)
    eventually(lambda: process.wait().stdout == "now\nlater\n")
    assert sandbox.run(["pgrep", "sleep"]).exit_code == 0
    process.kill()
    assert sandbox.run(["pgrep", "sleep"]).exit_code == 1


@pytest.mark.slow
def test_output_through_a_process_substitution_is_not_cut_off(sandbox):
    assert {sandbox.run("exec > >(tee log | cat) 2>&1; seq 3").stdout for _ in range(10)} == {"1\n2\n3\n"}


@pytest.mark.slow
def test_an_agent_that_root_stops_is_continued(sandbox):
    assert sandbox.run("kill -STOP 1; echo done").stdout == "done\n"


@pytest.mark.soak
def test_a_command_that_is_silent_for_longer_than_every_deadline_runs_once(sandbox):
    assert sandbox.run("echo ran >>count; sleep 65; cat count").stdout == "ran\n"


def test_output_streams_as_it_comes_and_input_goes_in(sandbox):
    process = sandbox.start("while read line; do echo got $line; done; echo end >&2")
    chunks = process.output()
    for word in ("one", "two"):
        assert process.write(f"{word}\n")
        assert next(chunks).data == f"got {word}\n".encode()
    process.close_stdin()
    assert [(chunk.stream, chunk.data, chunk.offset) for chunk in chunks] == [("stderr", b"end\n", 16)]
    assert not process.write("too late")


def test_a_character_split_across_chunks_decodes_whole(sandbox):
    process = sandbox.start(
        r"printf 'a\360\237'; sleep .1; printf x >&2; sleep .1; printf '\220'; sleep .1; printf '\207'"
    )
    chunks = [chunk for chunk in process.output() if chunk.stream == "stdout"]
    assert len(chunks) > 1
    assert "".join(chunk.text for chunk in chunks) == process.wait().stdout == "a🐇"


def test_output_is_read_again_from_any_offset_by_several_readers(sandbox):
    process = sandbox.start("seq 500000")
    whole = "".join(f"{n}\n" for n in range(1, 500001)).encode()

    def read_from(offset):
        return b"".join(chunk.data for chunk in sandbox.process(process.id).output(offset))

    process.wait()
    offsets = [0, 1, 65536, 1_234_567, len(whole) - 1, len(whole)]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(read_from, offsets)) == [whole[offset:] for offset in offsets]
    with pytest.raises(InvalidError, match="past the end"):
        read_from(len(whole) + 1)


@pytest.mark.slow
def test_a_slow_reader_stalls_nobody_and_loses_nothing(daemon):
    sandbox = Sandbox.create(memory="128M")
    process = sandbox.start("head -c 150M /dev/urandom | tee copy")
    slow = process.output()
    digest = hashlib.md5(next(slow).data)
    assert sum(len(chunk.data) for chunk in process.output()) == 150 << 20
    for chunk in slow:
        digest.update(chunk.data)
    assert digest.hexdigest() == sandbox.run("md5sum copy").stdout.split()[0]


@pytest.mark.slow
def test_output_that_could_not_be_kept_is_flagged(daemon):
    sandbox = Sandbox.create(memory="128M", disk="16M")
    quiet = sandbox.start("echo quiet; sleep 60")
    process = sandbox.start("head -c 40M /dev/zero")
    eventually(lambda: process.info().ended_at)
    chunks = list(process.output())
    assert chunks[0].missed == chunks[0].offset > 0
    assert sum(chunk.missed + len(chunk.data) for chunk in chunks) == 40 << 20
    assert process.wait().truncated
    assert [chunk.data for chunk in quiet.output(follow=False)] == [b"quiet\n"]


def test_a_result_over_its_size_is_flagged(sandbox):
    result = sandbox.run("seq 100000; echo why >&2", max_output=6)
    assert (result.stdout, result.stderr, result.truncated) == ("1\n2\n3\n", "why\n", True)


def test_signals_reach_the_process(sandbox):
    process = sandbox.start("trap 'echo caught; exit 7' TERM; echo ready; sleep 60 & wait")
    next(process.output())
    with pytest.raises(WaitTimeoutError):
        process.wait(0.1)
    process.kill(signal.SIGTERM)
    assert (process.wait(10).exit_code, process.wait().stdout) == (7, "ready\ncaught\n")
    process = sandbox.start(["sleep", "60"])
    process.kill("int")
    assert (process.wait().exit_code, process.wait().signal) == (130, 2)
    with pytest.raises(InvalidError, match="not a signal"):
        process.kill("SIGNOPE")


@pytest.mark.slow
def test_many_commands_run_at_once(sandbox):
    barrier = "touch $N; until [ $(ls | wc -l) = 30 ]; do sleep .5; done; echo $N"
    with ThreadPoolExecutor(30) as threads:
        results = threads.map(lambda n: sandbox.run(barrier, env={"N": str(n)}).stdout, range(30))
        assert list(results) == [f"{n}\n" for n in range(30)]


def test_an_id_runs_once(sandbox):
    for _ in range(3):
        assert sandbox.start("echo ran >>count; cat count", id="once").wait().stdout == "ran\n"
    with pytest.raises(ConflictError):
        sandbox.start("echo other", id="once")
    with pytest.raises(NotFoundError):
        sandbox.process("absent")


@pytest.mark.slow
def test_an_id_whose_result_is_forgotten_still_does_not_run_again(sandbox):
    sandbox.start(["true"], id="old").wait()
    for _ in range(1010):
        sandbox.run(["/absent"])
    assert len(sandbox.processes()) == 1000
    with pytest.raises(ConflictError, match="already run"):
        sandbox.start(["true"], id="old")


def test_input_that_is_sent_twice_is_written_once(daemon, sandbox):
    process = sandbox.start("cat")
    path = f"/sandboxes/{sandbox.id}/processes/{process.id}/stdin"
    for offset, data in ((0, b"abc"), (0, b"abc"), (1, b"bcde")):
        daemon.http.post(path, params={"writer": "w", "offset": offset}, content=data).raise_for_status()
    process.close_stdin()
    assert process.wait().stdout == "abcde"


def test_a_signal_or_an_end_of_input_that_is_sent_twice_arrives_once(daemon, sandbox):
    process = sandbox.start(
        ["sh", "-c", "trap 'echo signal' WINCH; echo ready; cat; echo ended; cat; echo again"], pty=True
    )
    next(process.output())
    path = f"/sandboxes/{sandbox.id}/processes/{process.id}"
    for _ in range(2):
        daemon.http.post(f"{path}/signal", json={"id": "once", "signal": "WINCH"}).raise_for_status()
        daemon.http.post(f"{path}/stdin", params={"writer": "w", "close": True}).raise_for_status()
        time.sleep(0.2)
    assert process.info().exit_code is None
    process.close_stdin()
    assert process.wait().stdout.split() == ["ready", "signal", "ended", "again"]


@pytest.mark.slow
def test_a_user_that_stops_new_processes_holds_up_nothing_else(sandbox):
    stopper = sandbox.start("while :; do kill -STOP -1; done", user="user")
    assert sandbox.run("sleep 60", user="user", timeout=1).timed_out
    assert sandbox.run("echo here").stdout == "here\n"
    stopper.kill()


def test_input_that_is_never_read_does_not_hang_the_caller(sandbox):
    assert sandbox.run("head -c 1", stdin=bytes(5 << 20)).stdout_bytes == b"\0"
    assert sandbox.run("sleep 600", stdin=bytes(5 << 20), timeout=0.5).timed_out


def test_a_shell_keeps_a_path_that_was_asked_for(sandbox):
    shell = sandbox.start(env={"PATH": "/mine:/usr/bin"})
    shell.write("echo $PATH; exit\n")
    assert shell.wait().stdout == "/mine:/usr/bin\n"
