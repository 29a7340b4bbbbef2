"""How a microVM is saved and restored, and the ways in which that is known to go wrong."""

import os
import shutil
import subprocess
import time

import pytest
from support import runtime
from support.memory import remember, start_keeper

from hutch import HostError, Pools, Sandbox
from hutch.host import packages

pytestmark = [pytest.mark.slow, pytest.mark.microvm_only]
DRAW = """
import os, time
with open("/dev/shm/drawn", "w", buffering=1) as drawn:
    print(flush=True)
    while True:
        print(time.time(), os.urandom(8).hex(), file=drawn)
        time.sleep(0.001)
"""
# It has the only processor from the moment that a restore sets the clock, or else from when its cgroup is thawed.
ON_RESUME = """
import contextlib, os, sys, time
if sys.argv[2] == "wake":
    open("/sys/fs/cgroup/cgroup.procs", "w").write("0")
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(99))
time.clock_settime(time.CLOCK_REALTIME, time.time() - 60)
timer = os.timerfd_create(time.CLOCK_REALTIME)
os.timerfd_settime(timer, flags=os.TFD_TIMER_ABSTIME | os.TFD_TIMER_CANCEL_ON_SET, initial=time.time() + 1e6)
print(flush=True)
with contextlib.suppress(OSError):
    os.read(timer, 8)
exec(sys.argv[1])
"""


def files_of(daemon, snapshot):
    return {file.stat().st_ino: file.stat().st_size for file in (daemon.home / "snapshots" / snapshot.id).iterdir()}


def paused_with_a_trap(code, moment="wake"):
    sandbox = Sandbox.create(cpus=1)
    next(sandbox.start(["python3", "-c", ON_RESUME, code, moment]).output())
    sandbox.pause()
    time.sleep(0.1)
    return sandbox


@pytest.mark.qemu_sample
def test_creates_and_forks_map_one_file_and_have_a_disk_each(daemon):
    def inodes(sandboxes, name):
        machines = [daemon.manifest_of(each)["link"]["interface"][1:] for each in sandboxes]
        return len({(daemon.home / "machines" / machine / name).stat().st_ino for machine in machines})

    created = [Sandbox.create() for _ in range(3)]
    forks = created[0].fork(2)
    assert (inodes(created, "memory"), inodes(forks, "memory"), inodes(created + forks, "disk")) == (1, 1, 5)
    (boot,) = {each.run("dmesg | grep 'Run /init'").stdout for each in created}
    assert boot


@pytest.mark.sample
def test_a_later_snapshot_stores_only_what_changed_and_needs_no_earlier_one(daemon, sandbox):
    sandbox.run("head -c 60M /dev/urandom >/dev/shm/a; md5sum /dev/shm/a >sum")
    first = sandbox.snapshot()
    sandbox.run("echo more >/dev/shm/b")
    second = sandbox.snapshot()
    before, after = files_of(daemon, first), files_of(daemon, second)
    assert sum(before.values()) > 60 << 20 > 4 * sum(size for inode, size in after.items() if inode not in before)
    first.delete()
    sandbox.destroy()
    assert second.fork()[0].run("md5sum --quiet -c sum && cat /dev/shm/b").stdout == "more\n"


def test_layers_do_not_pile_up(daemon, sandbox):
    start_keeper(sandbox)
    for number in range(20):
        remember(sandbox, number)
        snapshot = sandbox.snapshot("last", replace=True)
    assert len(files_of(daemon, snapshot)) < 10
    assert remember(snapshot.fork()[0]) == ([str(number) for number in range(20)],) * 2


def test_damage_to_one_snapshot_is_not_handed_on_to_the_next(daemon, sandbox):
    start_keeper(sandbox)
    remember(sandbox, "kept")
    os.truncate(max((daemon.home / "snapshots" / sandbox.snapshot().id).glob("memory-*")), 8192)
    assert remember(sandbox.snapshot().fork()[0]) == (["kept"],) * 2


@pytest.mark.qemu_sample
def test_no_copy_runs_before_it_has_the_time_and_entropy_of_its_own(sandbox):
    next(sandbox.start(["python3", "-c", DRAW]).output())
    snapshot = sandbox.snapshot()
    saved = time.time()
    sandbox.destroy()
    Pools().set(snapshot, 1, wait=True)
    time.sleep(1)
    claimed, draws = time.time(), []
    for fork in snapshot.fork(2):
        lines = [line.split() for line in fork.run("sleep .2; head -n -1 /dev/shm/drawn").stdout.splitlines()]
        moments = [float(moment) for moment, _ in lines]
        assert not [moment for moment in moments if saved < moment < claimed - 0.5]
        draws.append([value for _, value in lines[sum(moment < saved for moment in moments) :]])
    assert all(draws) and not set(draws[0]) & set(draws[1])


@pytest.mark.sample
def test_the_console_of_a_guest_that_panics_on_resume_reaches_the_caller(daemon):
    sandbox = paused_with_a_trap("open('/proc/sysrq-trigger', 'w').write('c')")
    with pytest.raises(HostError, match="Kernel panic"):
        sandbox.resume()
    assert sandbox.info().state == "paused"


@pytest.mark.parametrize("moment", ["wake", "claim"])
def test_a_guest_that_hangs_on_resume_costs_one_timeout(daemon, moment):
    sandbox, before = paused_with_a_trap("open('/sys/class/net/eth0/flags', 'w').write('0')", moment), daemon.status()
    with pytest.raises(HostError, match="did not answer within 30 s"):
        sandbox.resume()
    assert daemon.status()["fallbacks"] == before["fallbacks"]


def test_disks_share_their_blocks_where_the_file_system_can(tmp_path, own_daemon, request):
    packages.require({"mkfs.xfs": "xfsprogs"})
    (mount := tmp_path / "m").mkdir()
    subprocess.run(["mkfs.xfs", "-q", "-dfile,size=4g", tmp_path / "image"], check=True)
    subprocess.run(["mount", "-o", "loop", tmp_path / "image", mount], check=True)
    (tmp_path / "image").unlink()
    request.session.addfinalizer(lambda: subprocess.run(["umount", "--lazy", mount], check=True))
    own_daemon(parent=mount)
    sandbox = Sandbox.create(memory="128M")
    sandbox.run("dd if=/dev/zero of=big bs=4M count=100 oflag=direct; echo end >>big")
    os.sync()
    before = shutil.disk_usage(mount).used
    forks = sandbox.snapshot().fork(3)
    os.sync()
    assert shutil.disk_usage(mount).used - before < 200 << 20
    assert [fork.run("tail -c 4 big").stdout for fork in forks] == ["end\n"] * 3


@pytest.mark.skipif(runtime.NAME != "qemu", reason="it is about QEMU")
def test_the_hosts_own_qemu_serves_and_older_snapshots_keep_theirs(own_daemon):
    packages.require({"qemu-system-x86_64": "qemu-system-x86"})
    daemon = own_daemon()
    start_keeper(old := Sandbox.create())
    remember(old, "old")
    old.pause()
    with (daemon.home / "hutch.toml").open("a") as config:
        config.write('[setup]\nqemu = "/usr/bin/qemu-system-x86_64"\n')
    daemon.restart()
    assert daemon.status()["runtime"].split()[1].rstrip(",") in subprocess.getoutput("qemu-system-x86_64 --version")
    start_keeper(new := Sandbox.create())
    remember(new, "new")
    assert daemon.report("gc") == []
    assert [remember(each.fork()[0].fork()[0])[1] for each in (old, new)] == [["old"], ["new"]]
