import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually

from hutch import (
    ConflictError,
    HostError,
    HostFullError,
    HutchError,
    InvalidError,
    NotFoundError,
    Pools,
    Sandbox,
    Volumes,
)

WRITABLE, READABLE = {"/data": "kept"}, {"/data": "kept:ro"}


@pytest.fixture(autouse=True)
def volume(daemon):
    return Volumes().create("kept", "32M")


@pytest.mark.slow
def test_it_outlives_its_sandbox_and_has_a_limit():
    with Sandbox.create(volumes=WRITABLE) as first:
        assert first.run("echo one >/data/a && ln -s a /data/b && chmod 600 /data/a", user="user").exit_code == 0
        assert "No space left" in first.run("head -c 40M /dev/zero >/data/large").stderr
        assert 20 << 20 < first.files.stat("/data/large").size < 32 << 20
    second = Sandbox.create(volumes={"/workspace/deep/er": "kept"})
    assert second.run("cd deep/er; ls; cat b; stat -c '%U %a' a").stdout == "a\nb\nlarge\none\nuser 600\n"


@pytest.mark.slow
def test_one_writer_or_many_readers():
    def attempt(_):
        try:
            return Sandbox.create(volumes=WRITABLE)
        except ConflictError:
            return None

    (writer,) = filter(None, ThreadPoolExecutor(4).map(attempt, range(4)))
    writer.files.write("/data/a", "one")
    writer.pause()
    for wanted in (WRITABLE, READABLE):
        with pytest.raises(ConflictError, match=f"being written by sandbox {writer.id}"):
            Sandbox.create(volumes=wanted)
    with pytest.raises(ConflictError, match="Destroy it first"):
        Volumes().remove("kept")
    writer.destroy()
    readers = [first := Sandbox.create(volumes=READABLE), *first.fork(), Sandbox.create(volumes=READABLE)]
    for reader in readers:
        done = reader.run("cat /data/a; mount -o remount,rw /data; echo two >/data/a")
        assert (done.stdout, "Read-only file system" in done.stderr) == ("one", True)
    assert Volumes().get("kept").readers == [reader.id for reader in readers]
    with pytest.raises(ConflictError, match="being read"):
        Sandbox.create(volumes=WRITABLE)


@pytest.mark.slow
def test_a_snapshot_leaves_it_out_and_no_copy_writes_beside_the_original(daemon):
    sandbox = Sandbox.create(volumes=WRITABLE)
    writing = sandbox.start("cd /data; cat >>log")
    writing.write("one\n")
    eventually(lambda: sandbox.run("cat /data/log").stdout == "one\n")
    snapshot = sandbox.snapshot()
    for copy in (sandbox.fork, lambda: sandbox.snapshot(files_only=True), lambda: snapshot.save_as_image("a")):
        with pytest.raises(ConflictError, match="second writer of volume kept"):
            copy()
    with pytest.raises(ConflictError, match="being written"):
        Sandbox.create(snapshot=snapshot)
    with pytest.raises(ConflictError, match="cannot have a pool"):
        Pools().set(snapshot, 1)
    sandbox.pause()
    daemon.restart()
    sandbox.resume()
    writing.write("two\n")
    eventually(lambda: sandbox.run("cat /data/log").stdout == "one\ntwo\n")
    for discard in (False, True):
        sandbox.run("echo later >/data/new; echo later >own")
        sandbox.restore(snapshot, discard=discard)
        assert sandbox.run("cat /data/new own; rm /data/new").stdout == "later\n"
    sandbox.destroy()
    with pytest.raises(ConflictError, match="cannot start without volume kept"):
        Volumes().remove("kept")
    with pytest.raises(ConflictError, match="second writer"):
        snapshot.fork(2)
    with pytest.raises(ConflictError, match="only with the volumes that it had"):
        Sandbox.create(snapshot=snapshot, volumes=READABLE)
    assert Sandbox.create(snapshot=snapshot).files.read("/data/log") == b"one\ntwo\n"


@pytest.mark.slow
def test_what_a_snapshot_cannot_hold_of_it_fails_and_changes_nothing():
    sandbox = Sandbox.create(volumes=WRITABLE)
    holder = sandbox.start("exec 3>/data/a; echo open; cat")
    next(holder.output())
    snapshot = sandbox.snapshot()
    sandbox.files.remove("/data/a")
    with pytest.raises(HutchError, match="volume"):
        sandbox.pause()
    if runtime.MICROVM:
        sandbox.restore(snapshot, discard=True)
        holder = sandbox.process(holder.id)
        assert "Stale file handle" in sandbox.run(f"cat /proc/{holder.info().pid}/fd/3").stderr
    else:
        with pytest.raises(HutchError, match="volume"):
            sandbox.restore(snapshot, discard=True)
    holder.close_stdin()
    assert holder.wait(10).exit_code == 0
    assert sandbox.pause().state == "paused"


@pytest.mark.slow
def test_what_was_synced_is_on_the_hosts_disk_and_a_crash_of_the_daemon_changes_nothing(daemon, volume, tmp_path):
    sandbox, file = Sandbox.create(volumes=WRITABLE), daemon.home / f"volumes/{volume.id}.ext4"
    daemon.restart()
    assert sandbox.run("echo precious >/data/a && sync /data/a").exit_code == 0
    shutil.copy(file, cut := tmp_path / "after a power cut")
    subprocess.run(["e2fsck", "-fy", cut], capture_output=True)
    assert subprocess.run(["debugfs", "-R", "cat /data/a", cut], capture_output=True).stdout == b"precious\n"
    assert file.stat().st_blocks * 512 >= volume.size
    with pytest.raises(ConflictError, match="being written"):
        Sandbox.create(volumes=WRITABLE)


def test_links_in_it_lead_nowhere_on_the_host(daemon):
    sandbox = Sandbox.create(volumes=WRITABLE)
    sandbox.run(f"ln -s {daemon.home}/token /data/absolute; ln -s ../../../../token /data/relative")
    assert sandbox.run("cat /data/absolute /data/relative; ls /data/../lost+found").stdout == ""


def test_bad_requests(volume):
    assert Volumes().create("kept", "32M") == volume
    with pytest.raises(ConflictError, match="already a volume 'kept', of 32M"):
        Volumes().create("kept")
    with pytest.raises(HostFullError):
        Volumes().create("huge", "1T")
    with pytest.raises(NotFoundError, match="no volume 'other'"):
        Sandbox.create(volumes={"/data": "other"})
    for paths in (["data"], ["/"], ["/proc/x"], ["/etc"], ["/a/../run"], ["/a", "/a/b"], ["/a", "/a/"]):
        with pytest.raises(InvalidError):
            Sandbox.create(volumes=dict.fromkeys(paths, "kept:ro"))


@pytest.mark.slow
def test_the_command_line(daemon):
    assert daemon.cli("volume", "create", "cache", "--size", "16M").stdout == "cache\n"
    assert daemon.cli("run", "-v", "cache:/tmp", "sh", "-c", "echo one >/tmp/a").returncode == 0
    assert daemon.cli("run", "-v", "cache:/c:ro", "cat", "/c/a").stdout == "one\n"
    assert "use --copy" in daemon.cli("run", "-v", "./mine:/c", "true").stderr
    assert [each["size"] for each in daemon.report("volume", "ls")] == [16 << 20, 32 << 20]
    assert daemon.cli("volume", "rm", "cache").stdout == "cache\n"


MAPPING = """
import mmap, os, sys, time
with open("/data/mapped", "w+b") as file:
    file.truncate(4096)
    mapped = mmap.mmap(file.fileno(), 0, trackfd=False)
mapped[:4] = b"kept"
print(flush=True)
time.sleep(600)
"""


@pytest.mark.parametrize("paused", [False, True])
def test_what_was_written_to_a_mapping_survives_its_sandbox(daemon, paused):
    Volumes().create("mapped", "16M")
    writer = Sandbox.create(volumes={"/data": "mapped"})
    next(writer.start(["python3", "-c", MAPPING]).output())
    if paused:
        writer.pause()
    writer.destroy()
    assert Sandbox.create(volumes={"/data": "mapped"}).files.read("/data/mapped")[:4] == b"kept"


def test_a_deleted_file_that_is_only_mapped_refuses_a_save(daemon):
    Volumes().create("mapped", "16M")
    sandbox = Sandbox.create(volumes={"/data": "mapped"})
    next(sandbox.start(["python3", "-c", MAPPING]).output())
    sandbox.files.remove("/data/mapped")
    with pytest.raises(HostError, match="mapped"):
        sandbox.snapshot()
