import signal
import time

import pytest
from support import runtime
from support.daemon import eventually
from support.screen import Screen

from hutch.sandboxes.terminals import GRACE_SECONDS

DETACH = "\x10\x11"


@pytest.fixture
def shell(daemon, sandbox):
    screen = Screen(daemon, "shell", sandbox.id)
    screen.shows("/workspace#")
    yield screen
    screen.child.close(force=True)


def programs(sandbox):
    return set(sandbox.run(runtime.LIST_PROGRAMS).stdout.split()) - {"hutch-agent", "ps"}


def test_the_client_exits_with_the_shell_though_a_job_lives_on(shell):
    shell.type("sleep 60 &\rexit 7\r")
    assert shell.exit_code(seconds=5) == 7


def test_ctrl_c_and_ctrl_z_reach_the_foreground_job(shell, sandbox):
    for key, status in (("\x03", 130), ("\x1a", 148)):
        shell.type("sleep 600\r")
        eventually(lambda: "sleep" in programs(sandbox))
        shell.type(key)
        eventually(lambda: sandbox.run("ps -o stat= -C sleep").stdout[:1] in ("", "T"))
        shell.type("echo status $?\r")
        shell.shows(f"status {status}")


def test_a_resize_reaches_the_program(shell):
    shell.type("""bash -c 'trap "stty size" WINCH; stty size; while sleep .1; do :; done'\r""")
    shell.shows("24 100")
    shell.resize(30, 120)
    shell.shows("30 120")


@pytest.mark.slow
def test_vim_and_top_work(shell, sandbox):
    shell.type("vim note\r")
    shell.shows('"note" [New]')
    shell.type("ihéllo\x1b")
    shell.shows("héllo")
    shell.type(":wq\r")
    eventually(lambda: "vim" not in programs(sandbox))
    assert sandbox.files.read("note") == "héllo\n".encode()
    shell.type("top\r")
    shell.shows("hutch-a")
    shell.type("q")
    eventually(lambda: "top" not in programs(sandbox))


@pytest.mark.slow
def test_a_large_paste_arrives_whole(shell, sandbox):
    text = "".join(f"line {n} of a long paste\n" for n in range(1500))
    shell.type("stty -echo; echo go$?; cat >pasted; echo done$?\r")
    shell.shows("go0")
    shell.type(text + "\x04")
    shell.shows("done0")
    assert sandbox.files.read("pasted").decode() == text


@pytest.mark.slow
def test_a_detached_shell_lives_on_and_is_attached_again(daemon, shell, sandbox):
    shell.type("kept=value; echo before$?\r")
    shell.shows("before0")
    shell.type(DETACH)
    assert shell.exit_code() == 0
    time.sleep(GRACE_SECONDS + 1)
    again = Screen(daemon, "attach", sandbox.id)
    again.shows("before0")
    again.type("echo is $kept; exit\r")
    again.shows("is value")
    assert again.exit_code() == 0


@pytest.mark.slow
@pytest.mark.parametrize("keys", ["sleep 600 & sleep 600\r", "trap '' HUP; sleep 600 & sleep 600\r"])
def test_a_client_that_vanishes_leaves_no_process(shell, sandbox, keys):
    shell.type(keys)
    eventually(lambda: "sleep" in programs(sandbox))
    shell.child.kill(signal.SIGKILL)
    time.sleep(1)
    assert programs(sandbox) == {"bash", "sleep"}
    eventually(lambda: programs(sandbox) == set())


@pytest.mark.slow
def test_a_daemon_restart_hangs_up_only_the_clients_that_went(daemon, shell, sandbox):
    gone = Screen(daemon, "exec", "-it", sandbox.id, "sleep", "600")
    eventually(lambda: "sleep" in programs(sandbox))
    daemon.kill()
    gone.child.kill(signal.SIGKILL)
    shell.type("kept=typed-meanwhile\r")
    time.sleep(GRACE_SECONDS + 1)
    shell.shows("Waiting for the daemon")
    daemon.start()
    eventually(lambda: programs(sandbox) == {"bash"}, seconds=30)
    shell.type("echo is $kept\r")
    shell.shows("is typed-meanwhile")


@pytest.mark.slow
def test_a_shutdown_and_a_start_are_no_hang_up_either(daemon, shell):
    daemon.cli("shutdown")
    shell.type("echo typed$?\r")
    daemon.start()
    shell.shows("typed0")


def test_a_shell_without_a_sandbox_has_a_temporary_one(daemon):
    screen = Screen(daemon, "shell", "-u", "user")
    screen.shows("/workspace$")
    screen.type("\x04")
    assert screen.exit_code() == 0
    assert daemon.report("ls") == []


def test_a_copy_shows_its_progress(daemon, sandbox, tmp_path):
    (tmp_path / "big").write_bytes(bytes(64 << 20))
    screen = Screen(daemon, "cp", tmp_path / "big", f"{sandbox.id}:")
    screen.child.expect("64.0 MiB")
    assert screen.exit_code() == 0
