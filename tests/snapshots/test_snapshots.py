import contextlib
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import runtime
from support.daemon import eventually
from support.memory import remember, start_keeper

from hutch import (
    ConflictError,
    DamagedError,
    HostFullError,
    HutchError,
    InvalidError,
    NotFoundError,
    NotRunningError,
    Pools,
    QuotaError,
    Sandbox,
    Snapshot,
)

pytestmark = pytest.mark.slow


def test_memory_and_disk_agree_with_the_moment_whatever_happens_afterwards(daemon, sandbox):
    start_keeper(sandbox)
    remember(sandbox, "before")
    fallbacks = daemon.status()["fallbacks"]
    snapshot = sandbox.snapshot()
    assert remember(sandbox, "source") == (["before", "source"],) * 2
    (fork,) = snapshot.fork()
    assert remember(fork, "fork") == (["before", "fork"],) * 2
    fork.destroy()
    sandbox.destroy()
    assert remember(Sandbox.create(snapshot=snapshot.id)) == (["before"],) * 2
    assert daemon.status()["fallbacks"] == fallbacks


def test_names_tags_and_sizes(daemon, sandbox):
    first = sandbox.snapshot("first", tags={"kind": "a"})
    sandbox.run("head -c 20M /dev/urandom >big")
    second = sandbox.snapshot(tags={"kind": "b"})
    assert 19 << 20 < second.last_seen.size - first.last_seen.size < (70 if runtime.MICROVM else 25) << 20
    assert second.last_seen.size == sum(f.stat().st_size for f in (daemon.home / "snapshots" / second.id).iterdir())
    assert Snapshot.get("first").id == Snapshot.get(first.id[:6]).id == first.id
    assert [each.id for each in Snapshot.list()] == [second.id, first.id]
    assert [each.id for each in Snapshot.list({"kind": "b"})] == [second.id]
    page = daemon.http.get("/snapshots", params={"limit": 1}).json()
    rest = daemon.http.get("/snapshots", params={"limit": 1, "cursor": page["next_cursor"]}).json()
    assert ([each["id"] for each in rest["snapshots"]], rest["next_cursor"]) == ([first.id], None)
    with pytest.raises(ConflictError, match="has the name"):
        sandbox.snapshot("first")
    assert sandbox.snapshot("first", replace=True).id == Snapshot.get("first").id
    assert first.info().name is None
    with pytest.raises(InvalidError, match="not both"):
        Sandbox.create(image="base", snapshot="first")
    with pytest.raises(NotFoundError, match="no snapshot 'absent'"):
        Sandbox.create(snapshot="absent")


def test_a_retry_takes_no_second_snapshot(daemon, sandbox):
    def take(**body):
        return daemon.http.post(f"/sandboxes/{sandbox.id}/snapshots", json=body, headers={"Idempotency-Key": "once"})

    with ThreadPoolExecutor() as threads:
        replies = list(threads.map(lambda _: take(), range(3)))
    assert sorted(reply.status_code for reply in replies) == [200, 200, 201]
    assert len(Snapshot.list()) == 1
    assert take(name="other").status_code == 409


def test_a_snapshot_goes_when_its_time_is_up(daemon, sandbox):
    kept, brief = sandbox.snapshot(), sandbox.snapshot(ttl=0.5)
    eventually(lambda: [each.id for each in Snapshot.list()] == [kept.id])
    eventually(lambda: not (daemon.home / "snapshots" / brief.id).exists())


def test_a_destroyed_sandbox_has_nothing_to_save(sandbox):
    sandbox.destroy()
    for action in (sandbox.snapshot, sandbox.fork, sandbox.pause, sandbox.resume):
        with pytest.raises(NotRunningError, match="destroyed"):
            action()


def test_the_quota_refuses_new_snapshots_and_keeps_the_old(own_daemon):
    quota = "220M" if runtime.MICROVM else "30M"
    daemon = own_daemon(f'[pool]\nsize = 0\n[snapshots]\nquota = "{quota}"\n')
    sandbox = Sandbox.create()
    first = sandbox.snapshot()
    sandbox.run("head -c 20M /dev/urandom >big")
    with pytest.raises(QuotaError, match=f"quota of {quota}"):
        sandbox.snapshot()
    assert ([each.id for each in Snapshot.list()], daemon.debris()) == ([first.id], [])
    sandbox.pause()
    first.delete()
    assert sandbox.snapshot().last_seen.size == daemon.status()["snapshots_size"]


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
@pytest.mark.parametrize("files_only", [False, True])
def test_a_damaged_snapshot_is_named_and_changes_nothing(daemon, sandbox, damage, files_only):
    snapshot = sandbox.snapshot("hurt", files_only=files_only)
    file = max((daemon.home / "snapshots" / snapshot.id).iterdir(), key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.unlink()  # Other snapshots may have links to it.
    if damage != "missing":
        file.write_bytes(content if damage == "flipped" else content[:4096])
    remember(sandbox, "later")
    for use in (lambda: Sandbox.create(snapshot="hurt"), snapshot.fork, lambda: sandbox.restore("hurt")):
        with pytest.raises(DamagedError, match=f"Snapshot hurt is damaged.*{file.name}"):
            use()
    assert remember(sandbox)[0] == ["later"]
    assert len(Sandbox.list()) == len(Snapshot.list()) == 1


@pytest.mark.parametrize("when", ["before", "during"])
def test_a_full_host_disk_leaves_the_source_usable_and_no_debris(small_host_disk, own_daemon, when):
    daemon = own_daemon('[pool]\nsize = 0\n[capacity]\ndisk_reserve = "10M"\n', parent=small_host_disk)
    sandbox = Sandbox.create()
    start_keeper(sandbox)
    remember(sandbox, "kept")
    sandbox.run("head -c 400M /dev/urandom >/dev/shm/big")
    os.sync()

    def fill():
        # It fails if the save has taken the rest meanwhile.
        with open(small_host_disk / "ballast", "wb") as ballast, contextlib.suppress(OSError):
            os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(small_host_disk).free - (100 << 20))

    for action in (sandbox.snapshot, sandbox.pause):
        with ThreadPoolExecutor() as threads:
            if when == "before":
                fill()
            saving = threads.submit(action)
            if when == "during":
                while not list(daemon.home.glob(f"snapshots/*/{runtime.SAVED}")):
                    assert not saving.done()
                fill()
            with pytest.raises(HostFullError, match="disk"):
                saving.result()
        assert (Snapshot.list(), daemon.debris(), sandbox.info().state) == ([], [], "running")
        (small_host_disk / "ballast").unlink()
        assert remember(sandbox) == (["kept"],) * 2
    snapshot = sandbox.snapshot()
    if not runtime.MICROVM:  # Its restore needs as much room again, which this disk does not have.
        assert remember(snapshot.fork()[0]) == (["kept"],) * 2


@pytest.mark.parametrize("action", ["snapshots", "pause", "restore", "fork"])
def test_a_daemon_killed_half_way_leaves_the_source_usable_and_no_debris(daemon, sandbox, action):
    start_keeper(sandbox)
    remember(sandbox, "kept")
    sandbox.run("head -c 200M /dev/urandom >big")
    body = {"restore": {"snapshot": sandbox.snapshot().id}, "fork": {"count": 2}}.get(action, {})
    for delay in (0.01, 0.1, 0.25, 0.45, 0.7):
        sandbox.resume()
        with ThreadPoolExecutor() as threads:
            threads.submit(daemon.http.post, f"/sandboxes/{sandbox.id}/{action}", json=body)
            time.sleep(delay)
            daemon.kill()
        daemon.start()
        sandbox.resume()
        assert remember(sandbox) == (["kept"],) * 2
        assert sandbox.run("sleep 30", timeout=0.2).timed_out
        assert daemon.status()["orphans"] == 0
        eventually(lambda: not daemon.debris())
        assert len(Sandbox.list()) in (1, 3)
        for fork in Sandbox.list()[:-1]:
            fork.destroy()
    for snapshot in Snapshot.list():
        with snapshot.fork()[0] as copy:
            assert remember(copy) == (["kept"],) * 2


def test_what_was_acknowledged_survives_a_power_cut(small_host_disk, own_daemon, tmp_path):
    """A copy of the device under the home has only what the file system had sent to it."""
    daemon = own_daemon('[pool]\nsize = 0\n[capacity]\ndisk_reserve = "10M"\n', parent=small_host_disk)
    os.sync()  # The settings, which the test wrote.
    paused, running = Sandbox.create(), Sandbox.create()
    for sandbox in (paused, running):
        start_keeper(sandbox)
        remember(sandbox, "kept")
    paused.pause()
    snapshot = running.snapshot()
    subprocess.run(["cp", "--sparse=always", tmp_path / "image", tmp_path / "cut"], check=True)
    daemon.destroy_all()
    assert daemon.cli("shutdown").returncode == 0
    subprocess.run(["umount", "--lazy", small_host_disk], check=True)
    subprocess.run(["mount", "-o", "loop", tmp_path / "cut", small_host_disk], check=True)
    (tmp_path / "cut").unlink()
    daemon.start()
    assert (paused.resume().state, running.info().state) == ("running", "failed")
    running.restore(snapshot)
    assert [remember(each) for each in (paused, running)] == [(["kept"],) * 2] * 2


def test_a_disk_that_is_full_of_random_data_is_saved_and_restored(daemon):
    sandbox = Sandbox.create(disk="300M", memory="128M")
    assert "No space left" in sandbox.run("cat /dev/urandom >fill").stderr
    digest = sandbox.run("md5sum fill").stdout
    with pytest.raises(ConflictError, match=r"disk( in use|, which a microVM keeps)"):
        sandbox.fork(disk="100M")
    snapshot = sandbox.snapshot()
    sandbox.pause()
    sandbox.resume()
    sandbox.restore(snapshot)
    for each in (sandbox, *snapshot.fork()):
        assert each.run("md5sum fill; hostname").stdout == f"{digest}{each.id}\n"
        assert "No space left" in each.run("head -c 20M /dev/urandom >more").stderr
        each.files.remove("fill")
        eventually(lambda each=each: each.run("head -c 200M /dev/urandom >more").exit_code == 0)
        assert "oom" not in [event.type for event in each.history()]


def test_saving_a_sandbox_near_its_memory_limit_kills_nothing_and_keeps_the_limit(daemon):
    sandbox = Sandbox.create(memory="256M")
    assert sandbox.run("mkdir t; cd t; seq 30000 | xargs touch").exit_code == 0
    holder = sandbox.start(["python3", "-c", "import os; kept = os.urandom(135 << 20); print(flush=True); input()"])
    next(holder.output())
    for _ in range(2):
        snapshot = sandbox.snapshot()
        sandbox.pause()
        sandbox.resume()
    time.sleep(1)
    assert holder.info().exit_code is None
    assert sandbox.run(["python3", "-c", "kept = [b'x' * (1 << 20) for _ in range(700)]"]).oom_killed
    with pytest.raises(ConflictError, match=r"memory( in use|, which a microVM keeps)"):
        snapshot.fork(memory="128M")


def test_a_snapshot_that_is_deleted_while_it_is_restored_from_is_all_or_nothing(daemon, sandbox):
    remember(sandbox, "kept")
    snapshot = sandbox.snapshot()
    with ThreadPoolExecutor() as threads:
        forking = threads.submit(snapshot.fork, 6)
        eventually(lambda: len(Sandbox.list()) > 1)
        snapshot.delete()
        assert [remember(fork)[0] for fork in forking.result()] == [["kept"]] * 6


def test_paging_misses_no_snapshot_that_took_long(daemon, sandbox):
    other = Sandbox.create()
    sandbox.run("head -c 150M /dev/urandom >/dev/shm/big")
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(sandbox.snapshot)
        eventually(lambda: list(daemon.home.glob(f"snapshots/*/{runtime.SAVED}")))
        expected = [other.snapshot().id, slow.result().id]
    first = daemon.http.get("/snapshots", params={"limit": 1}).json()
    second = daemon.http.get("/snapshots", params={"cursor": first["next_cursor"]}).json()
    assert [each["id"] for each in first["snapshots"] + second["snapshots"]] == expected


def test_a_create_that_races_a_deletion_keeps_its_lineage_or_is_refused(sandbox):
    root = sandbox.snapshot()
    for number in range(12):
        middle = sandbox.snapshot()
        with ThreadPoolExecutor() as threads, contextlib.suppress(NotFoundError):
            threads.submit(middle.delete)
            time.sleep(number / 5000)
            with Sandbox.create(snapshot=middle) as copy:
                assert [each.id for each in Snapshot.list(sandbox=copy)][-1:] == [root.id]
    assert [each.id for each in Snapshot.list()] == [root.id]


def test_a_pool_holds_copies_of_a_snapshot_and_follows_its_name(daemon, sandbox):
    start_keeper(sandbox)
    remember(sandbox, "old")
    timed = sandbox.start("sleep 600", timeout=2 * runtime.PACE)
    sandbox.snapshot("ready")
    Pools().set("ready", 2, wait=True)
    time.sleep(2 * runtime.PACE)
    copy = Sandbox.create(snapshot="ready", env={"A": "b"})
    assert copy.last_seen.warm
    assert [each.id for each in copy.processes()] == [each.id for each in sandbox.processes()]
    assert copy.process(timed.id).info().exit_code is None
    assert (remember(copy), copy.run("echo $A; hostname").stdout) == ((["old"],) * 2, f"b\n{copy.id}\n")
    remember(sandbox, "new")
    sandbox.snapshot("ready", replace=True)
    assert remember(Sandbox.create(snapshot="ready")) == (["old", "new"],) * 2
    Pools().set("ready", 2, wait=True)
    copy = Sandbox.create(snapshot="ready")
    assert (copy.last_seen.warm, remember(copy)) == (True, (["old", "new"],) * 2)
    Snapshot.get("ready").delete()
    (pool,) = [pool for pool in Pools().list() if pool.snapshot]
    assert (pool.ready, pool.error) == (0, "There is no snapshot 'ready'.")


def test_a_snapshots_pool_outlives_the_daemon_and_ends_with_the_snapshot(daemon, sandbox):
    snapshot = sandbox.snapshot()
    Pools().set(snapshot, 1, wait=True)
    Pools().set("base", 2, wait=True)
    members = set(daemon.pool_pids())
    daemon.restart()
    assert set(daemon.pool_pids()) == members
    assert Sandbox.create(snapshot=snapshot).last_seen.warm
    snapshot.delete()
    assert [pool.image for pool in Pools().list()] == ["base"]


@pytest.mark.gvisor_only("Runtime faults")
def test_snapshots_outlive_an_upgrade_of_the_runtime(own_daemon, tmp_path):
    daemon = own_daemon()
    paused, running = Sandbox.create(), Sandbox.create()
    for sandbox in (paused, running):
        start_keeper(sandbox)
        remember(sandbox, "old")
    memory, files = paused.snapshot(), paused.snapshot(files_only=True)
    paused.pause()
    (old,) = daemon.home.glob("parts/runsc-*")
    (newer := tmp_path / "runsc").write_bytes(old.read_bytes().replace(b"20240729.0", b"20261116.0"))
    newer.chmod(0o755)
    with (daemon.home / "hutch.toml").open("a") as config:
        config.write(f'[setup]\nrunsc = "{newer}"\n')
    daemon.restart()
    assert daemon.status()["runtime"] == "gvisor 20261116.0"
    assert daemon.report("gc") == []

    def program_of(sandbox):
        return Path(f"/proc/{daemon.manifest_of(sandbox)['instance']['pid']}/exe").read_bytes()

    paused.resume()
    for sandbox in (paused, *running.fork(), *memory.fork()):
        assert (remember(sandbox), program_of(sandbox) == old.read_bytes()) == ((["old"],) * 2, True)
    (fresh,) = files.fork()[0].fork()
    assert (remember(fresh), program_of(fresh) == newer.read_bytes()) == ((["old"], None), True)
    for sandbox in Sandbox.list():
        sandbox.destroy()
    memory.delete()
    assert old.name in [each["name"] for each in daemon.report("gc", "--dry-run")]
    assert old.exists()
    daemon.report("gc")
    assert not old.exists()
    assert remember(files.fork()[0])[0] == ["old"]


def test_a_sandbox_that_dies_between_snapshots_leaves_no_debris(daemon, sandbox):
    sandbox.start(f"sleep .2; {runtime.SUICIDE}")
    for _ in range(20):
        try:
            sandbox.snapshot()
        except HutchError:
            break
    assert eventually(lambda: sandbox.info().state == "failed")
    assert not daemon.debris()


def test_the_daemons_own_calls_never_get_in_the_way_of_a_save(sandbox):
    """It asks after a resume who holds terminals, and a tenth of a second after each call whether it may doze."""
    for number in range(40):
        sandbox.pause()
        sandbox.resume()
        time.sleep(0.09 + number / 2000 if number % 2 else 0)
    assert sandbox.run("echo fine").stdout == "fine\n"
