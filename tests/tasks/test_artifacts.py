import hashlib

import pytest
from support.daemon import eventually
from support.disks import filled
from support.tasks import GATE, events, let_go, outcome, output, run, submit, until_output

from hutch import ConflictError, DamagedError, FileError, HostFullError, NotFoundError, Sandbox
from hutch.tasks.artifacts import Pack, Packer

pytestmark = pytest.mark.slow

MAKE = """
mkdir -p reports/deep /tmp/out .git; echo a >reports/a.xml; echo b >reports/deep/.b; echo c >/tmp/out/c; echo d >d.xml
echo no >.git/no.xml; echo own >changes.patch; chmod 4755 d.xml; ln -s /etc/shadow reports/link; ln -s / reports/root
"""


def test_artifacts_keep_their_paths_and_have_checksums(daemon, tmp_path):
    patterns = ["reports/**", "**/*.xml", "/tmp/out", "*.patch", "absent/*"]
    task = run(f"{MAKE} exit 1", lifecycle={"artifact_patterns": patterns})
    listed = task.download(tmp_path / "out")
    paths = ["changes.patch", "/tmp/out/c", "/workspace/changes.patch", "d.xml", "reports/a.xml", "reports/deep/.b"]
    assert [each.path for each in listed] == paths
    for each in listed:
        assert (
            hashlib.sha256(
                (tmp_path / "out" / ("_root" * each.path.startswith("/") + each.path)).read_bytes()
            ).hexdigest()
            == each.sha256
        )
    assert ((tmp_path / "out/d.xml").stat().st_mode & 0o7777, task.artifact("reports/deep/.b")) == (0o755, b"b\n")
    assert events(task, "warning") == ["No file matches absent/*"]
    assert daemon.http.get(f"/tasks/{task.id}/artifacts/content?path=d.xml&offset=1").content == b"\n"
    with pytest.raises(NotFoundError):
        task.artifact("../log")
    (tmp_path / "out/reports/a.xml").write_text("mine")
    with pytest.raises(ConflictError, match=r"would replace .*a\.xml"):
        task.download(tmp_path / "out")
    assert (tmp_path / "out/reports/a.xml").read_text() == "mine"
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/reports").symlink_to(tmp_path)
    with pytest.raises(FileError):
        task.download(tmp_path / "linked")
    (pack,) = daemon.home.glob("tasks/*/files-1.pack")
    pack.write_bytes(pack.read_bytes().replace(b"a\n", b"z\n"))
    with pytest.raises(DamagedError):
        task.download(tmp_path / "damaged")
    assert not (tmp_path / "damaged/reports/a.xml").exists()


def test_collecting_and_downloading_resume_after_a_crash(daemon_with):
    daemon = daemon_with('max_artifacts = "500M"')
    make = "seq 99999 >/tmp/big; truncate -s 200M /tmp/big; seq 9 >>/tmp/big; truncate -s 1G /tmp/huge"
    task = submit(f"{make}; sha256sum </tmp/big", lifecycle={"artifact_patterns": ["/tmp/big", "/tmp/huge"]})
    eventually(lambda: [pack for pack in daemon.home.glob("tasks/*/files-1.pack") if pack.stat().st_size], 60)
    daemon.restart()
    assert outcome(task) == ("completed", None)
    _, big, huge = task.artifacts()
    assert (big.sha256, big.error, huge.size) == (output(task).split()[0], None, 0)
    assert huge.error == "Its 1G are over the limit of 500M."
    assert next(daemon.home.glob("tasks/*/files-1.pack")).stat().st_size == (200 << 20) + 18
    pieces = task.stream_artifact("/tmp/big")
    first = next(pieces)
    daemon.restart()
    assert len(first) + sum(map(len, pieces)) == (200 << 20) + 18


def test_a_full_disk_keeps_the_sandbox_and_what_was_collected(small_host_disk, own_daemon):
    own_daemon('[pool]\nsize = 0\nspares = 0\n[capacity]\ndisk_reserve = "200M"\n', small_host_disk)
    patterns = {"artifact_patterns": "/tmp/*"}
    task = submit(
        f"echo x >a; echo small >/tmp/small; truncate -s 200M /tmp/big; echo up; {GATE}",
        lifecycle=patterns,
        verify="true",
    )
    until_output(task, "up")
    with filled(small_host_disk, leaving=300 << 20):
        let_go(task)
        assert (outcome(task), task.last_seen.exit_code) == (("failed_preserved", "collection"), 0)
        found = {each.path: each for each in task.artifacts()}
        assert (task.artifact("/tmp/small"), task.artifact().endswith(b"+x\n")) == (b"small\n", True)
        assert 0 < found["/tmp/big"].size < 200 << 20
        assert "disk is full" in found["/tmp/big"].error
        with filled(small_host_disk, leaving=150 << 20), pytest.raises(HostFullError):
            submit("true")
    assert (task.collect().state, task.last_seen.error, Sandbox.list()) == ("completed", None, [])
    assert task.artifact("/tmp/big") == bytes(200 << 20)


def test_retention_leaves_the_record_and_the_patch(daemon_with):
    daemon = daemon_with("retention.failed = 2")
    lifecycle = {"failure_action": "preserve", "artifact_patterns": "a"}
    completed, failed = run("echo x >a", lifecycle=lifecycle), run("echo x >a; false", lifecycle=lifecycle)
    assert failed.last_seen.state == "failed_preserved"
    eventually(lambda: failed.info().pruned_at)
    assert (failed.last_seen.state, Sandbox.list(), failed.artifact()) == ("failed", [], completed.artifact())
    assert ([len(task.artifacts()) for task in (failed, completed)], len(list(daemon.home.glob("tasks/*/log")))) == (
        [1, 2],
        1,
    )
    with pytest.raises(NotFoundError, match="past its retention"):
        failed.events()


def test_a_file_does_not_resume_with_anothers_bytes(tmp_path):
    packer = Packer(pack := Pack(tmp_path / "files.pack"))
    packer.end(packer.begin("empty so far", 0o644, "1"), "It stopped coming.")
    packer.add(packer.begin("later", 0o644, "2"), b"half")
    packer.close()
    packer = Packer(pack)
    assert (packer.resume("empty so far"), packer.resume("later").size) == (None, 4)
    packer.close()
