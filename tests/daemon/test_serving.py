import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from hutch import Sandbox

pytestmark = pytest.mark.slow


def test_racing_commands_start_one_daemon(own_daemon):
    daemon = own_daemon(start=False)
    with ThreadPoolExecutor(3) as threads:
        assert len(set(threads.map(lambda _: daemon.report("status")["pid"], range(3)))) == 1
    assert "already running" in daemon.cli("serve").stderr


def test_the_current_directory_is_never_imported_from(own_daemon, tmp_path):
    (tmp_path / "uvloop.py").write_text("raise SystemExit('imported')")
    assert own_daemon(start=False).cli("status", cwd=tmp_path).returncode == 0


def test_two_homes_do_not_disturb_each_other(own_daemon):
    first, second = own_daemon(), own_daemon()
    first.cli("create", "--name", "same")
    second.cli("create", "--name", "same")
    second.restart()
    second.cli("rm", "--all")
    second.cli("shutdown")
    assert first.cli("exec", "same", "echo", "here").stdout == "here\n"


def test_shutdown_can_empty_the_pools_and_leave_the_sandboxes_running(own_daemon):
    daemon = own_daemon("")
    Sandbox.create(name="kept").files.write("file", "kept")
    assert "still running: 1" in daemon.cli("shutdown", "--keep-running").stderr
    assert daemon.holdings()["directories"] == 1
    assert daemon.cli("exec", "kept", "cat", "file").stdout == "kept"


def test_sandboxes_that_have_gone_leave_the_daemon_no_descriptor(own_daemon):
    daemon = own_daemon()

    def descriptors_after_a_life():
        sandbox = Sandbox.create()
        next(sandbox.start("yes").output())
        sandbox.files.write("file", sandbox.files.read("/bin/bash"))
        sandbox.destroy()
        time.sleep(0.2)
        return len(os.listdir(f"/proc/{daemon.status()['pid']}/fd"))

    first, *later = (descriptors_after_a_life() for _ in range(4))
    assert max(later) <= first


def test_removing_the_token_replaces_it(own_daemon):
    daemon = own_daemon()
    old = (daemon.home / "token").read_text().strip()
    (daemon.home / "token").unlink()
    daemon.restart()
    for token, status in ((old, 401), ((daemon.home / "token").read_text().strip(), 200)):
        headers = {"Authorization": f"Bearer {token}"}
        assert (
            httpx.get(daemon.status()["url"] + "/api/v1/pools", headers=headers, trust_env=False).status_code == status
        )


@pytest.mark.parametrize(
    ("config", "complaint"),
    [("[limits]\nmemroy = '1G'", "limits: unknown field 'memroy'; did you mean 'memory'?"), ("[limits", "not TOML")],
)
def test_bad_settings_stop_the_daemon_from_starting(own_daemon, config, complaint):
    daemon = own_daemon(config, start=False)
    done = daemon.cli("status")
    assert done.returncode == 125
    assert complaint in done.stderr
    (daemon.home / "hutch.toml").write_bytes(b"\xef\xbb\xbf[limits]\r\nmemory = '256m'\r\n[pool]\r\nsize = 0")
    assert daemon.report("create")["memory"] == 256 << 20
