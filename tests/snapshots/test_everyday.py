"""One pass through everything, for `scripts/test --quick`."""

import pytest
from support.memory import remember, start_keeper
from support.oci import with_a_shell

from hutch import Images, Sandbox


@pytest.mark.sample
def test_snapshot_fork_pause_and_restore(daemon, sandbox):
    start_keeper(sandbox)
    remember(sandbox, "first")
    fallbacks, snapshot = daemon.status()["fallbacks"], sandbox.snapshot()
    remember(sandbox, "second")
    (fork,) = sandbox.fork()
    fork.pause()
    fork.resume()
    sandbox.restore(snapshot)
    assert (remember(sandbox), remember(fork)) == ((["first"],) * 2, (["first", "second"],) * 2)
    assert daemon.status()["fallbacks"] == fallbacks


@pytest.mark.slow
def test_import_and_build(daemon, tmp_path):
    (tmp_path / "archive").write_bytes(with_a_shell(User="app").oci_archive())
    Images().import_archive(tmp_path / "archive", name="parent")
    Images().build("child", dockerfile="FROM parent\nRUN id -u >/tmp/made")
    assert Sandbox.create(image="child").run("cat /tmp/made").stdout == "500\n"
