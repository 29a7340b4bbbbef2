from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from support.daemon import eventually
from support.memory import remember, start_keeper
from support.tasks import GATE, events, let_go, outcome, output, submit, until_output
from support.team import Member

from hutch import Sandbox, Secrets, Task, Volumes

NO_POOL = "[pool]\nsize = 0\nspares = 0\n[tasks]\ncheckpoint_share = 1\n"


@pytest.mark.slow
def test_a_home_that_is_at_work_comes_back_elsewhere(own_daemon, tmp_path):
    first = own_daemon(NO_POOL)
    member, archive = Member(first, project="default"), tmp_path / "backup.tar"
    Secrets().set("KEY", "a-made-up-value", hosts=["a.example.com"])
    Volumes().create("data", "32M")
    start_keeper(paused := Sandbox.create(name="paused"))
    remember(paused, "kept")
    paused.snapshot("saved")
    paused.pause()
    writer = Sandbox.create(name="writer", volumes={"/data": "data"})
    next(writer.start("echo unflushed >/data/a; echo; while :; do date >>/data/b; sleep .01; done").output())
    (done := submit("echo x >a")).wait()
    until_output(running := submit(f"echo $RANDOM$RANDOM; {GATE}; echo end", lifecycle={"checkpoint_every": 1}), "\n")
    taken = len(events(running, "checkpoint"))
    eventually(lambda: len(events(running, "checkpoint")) > taken, 60)
    both = ThreadPoolExecutor(2).map(partial(first.cli, "backup", "create"), [archive, tmp_path / "other.tar"])
    assert [each.stderr for each in both if each.returncode] == []
    (tmp_path / "other.tar").unlink()
    assert (archive.stat().st_mode & 0o777, writer.run("date >>/data/b").exit_code) == (0o600, 0)
    assert "--force" in first.cli("backup", "create", archive).stderr
    assert "is in use as a home" in first.cli("backup", "restore", archive).stderr
    said = output(running)
    first.destroy_all()

    second = own_daemon(NO_POOL, start=False)
    with archive.open("rb") as whole:
        (cut := tmp_path / "cut.tar").write_bytes(whole.read(1 << 20))
    assert "not a whole backup" in second.cli("backup", "restore", cut).stderr
    assert [path.name for path in second.home.iterdir()] == ["hutch.toml"]
    (newer := second.home / "volumes/newer").parent.mkdir()
    newer.touch()
    assert "is in use as a home" in second.cli("backup", "restore", archive).stderr
    newer.unlink()
    assert second.cli("backup", "restore", archive).returncode == 0
    archive.unlink()
    second.start()
    assert Sandbox.get("writer", url=second.status()["url"], token=member.token).info().state == "failed"
    Sandbox.get("writer").destroy()
    assert Sandbox.create(volumes={"/data": "data"}, secrets=["KEY"]).files.read("/data/a") == b"unflushed\n"
    Sandbox.get("paused").resume()
    assert [remember(each)[0] for each in (Sandbox.get("paused"), Sandbox.create(snapshot="saved"))] == [["kept"]] * 2
    assert Task.get(done.id).artifact().endswith(b"+x\n")
    running = Task.get(running.id)
    assert (
        "goes on from"
        in eventually(lambda: running.info().attempts[0].state == "running" and events(running, "resumed"))[0]
    )
    let_go(running)
    assert (outcome(running), output(running)) == (("completed", None), f"{said}end\n")
