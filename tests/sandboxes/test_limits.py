import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import eventually

from hutch import ConflictError, FileError, HostFullError, NotRunningError, Sandbox
from hutch.runtimes.interface import version_of

HOG = "python3 -c 'kept = []\nwhile True: kept.append(b\"x\" * (1 << 20))'"


@pytest.mark.slow
def test_the_cpu_limit_holds(daemon):
    sandbox = Sandbox.create(cpus=0.2)
    pid = daemon.manifest_of(sandbox)["cgroup"]["pids"] + "/cgroup.procs"

    def used():
        with open(pid) as members:
            stats = [open(f"/proc/{each}/stat").read().split() for each in members.read().split()]  # noqa: SIM115
        return sum(int(stat[13]) + int(stat[14]) for stat in stats) / os.sysconf("SC_CLK_TCK")

    sandbox.start("while :; do :; done & while :; do :; done")
    before, started = used(), time.monotonic()
    time.sleep(2)
    assert 0.05 < (used() - before) / (time.monotonic() - started) < 0.3


@pytest.mark.slow
def test_a_process_that_eats_all_memory_is_killed_and_the_sandbox_survives(daemon):
    sandbox = Sandbox.create(memory="256M")
    sandbox.files.write("kept", "precious")
    bystander = sandbox.start("cat")
    for _ in range(3):
        result = sandbox.run(HOG)
        assert (result.exit_code, result.oom_killed) == (137, True)
    assert sandbox.files.read("kept") == b"precious"
    assert bystander.info().exit_code is None
    assert sandbox.run("python3 -c 'x = b\"x\" * (150 << 20)'").exit_code == 0
    total = int(sandbox.run("grep MemTotal /proc/meminfo").stdout.split()[1]) >> 10
    assert 256 <= total <= 256 + 128 * runtime.MICROVM
    kills = [event.message for event in sandbox.history() if event.type == "oom"]
    assert len(kills) == 3
    assert "'python3'" in kills[0] and "256M" in kills[0]


@pytest.mark.slow
def test_files_larger_than_memory_kill_nothing(daemon):
    sandbox = Sandbox.create(memory="128M")
    result = sandbox.run("head -c 500M /dev/urandom | tee big | md5sum; md5sum <big")
    written, read = result.stdout.splitlines()
    assert (written, result.oom_killed) == (read, False)


@pytest.mark.slow
@pytest.mark.gvisor_only("Memory")
def test_memory_that_no_kill_can_free_fails_the_sandbox(daemon):
    sandbox = Sandbox.create(memory="128M")
    with pytest.raises(NotRunningError, match="out of memory"):
        while True:
            sandbox.run("cat /dev/zero >>/dev/hoard")
    eventually(lambda: sandbox.info().state == "failed")
    assert "128M" in sandbox.info().reason


@pytest.mark.slow
def test_a_full_disk_gives_enospc_and_recovers(daemon):
    sandbox, neighbour = Sandbox.create(disk="32M"), Sandbox.create(disk="32M")
    sandbox.files.write("old", "before")
    result = sandbox.run("head -c 100M /dev/urandom >/tmp/fill; stat -c %s /tmp/fill")
    assert "No space left on device" in result.stderr
    assert 30 << 20 < int(result.stdout) <= 32 << 20
    with pytest.raises(FileError) as full:
        sandbox.files.write("old", os.urandom(8 << 20))
    assert full.value.errno == errno.ENOSPC
    assert sandbox.run("cat old; ls -A").stdout == "beforeold\n"
    assert neighbour.run("head -c 20M /dev/urandom >fits").exit_code == 0
    sandbox.files.remove("/tmp/fill")
    eventually(lambda: sandbox.run("head -c 20M /dev/urandom >again").exit_code == 0)


@pytest.mark.slow
def test_sandboxes_cannot_fill_the_hosts_disk(small_host_disk, own_daemon):
    daemon = own_daemon(
        '[pool]\nsize = 0\n[capacity]\ndisk_reserve = "600M"\nqueue_timeout = 0\n', parent=small_host_disk
    )
    sandbox = Sandbox.create(disk="10G")
    while not daemon.status()["full"]:  # It is stopped early for what is still on its way to the disk.
        assert "No space left on device" in sandbox.run("cat /dev/urandom >>fill; sync").stderr
        os.sync()
    free = os.statvfs(small_host_disk)
    assert free.f_bavail * free.f_frsize > 300 << 20
    with pytest.raises(HostFullError, match="disk"):
        Sandbox.create()
    sandbox.files.remove("fill")
    if runtime.NAME != "firecracker" or version_of(daemon.status()["runtime"].split()[1]) >= (1, 17):  # Can discard.
        eventually(lambda: sandbox.run("head -c 10M /dev/urandom >again").exit_code == 0, seconds=30)


@pytest.mark.parametrize("user", ["root", "user"])
@pytest.mark.slow
@pytest.mark.qemu_sample
def test_the_process_limit_holds(daemon, user):
    sandbox = Sandbox.create(processes=40)
    program = """
import resource, subprocess
try: resource.setrlimit(resource.RLIMIT_NPROC, (999, 999))
except ValueError: pass
count = 0
try:
    while count < 100: subprocess.Popen(["sleep", "60"]); count += 1
except BlockingIOError: pass
print(count)
"""
    assert 30 <= int(sandbox.run(["python3", "-c", program], user=user).stdout) <= 40


def test_commands_count_towards_the_process_limit(daemon):
    sandbox = Sandbox.create(processes=32)
    for _ in range(32):
        sandbox.start(["sleep", "60"])
    with pytest.raises(ConflictError, match="limit of 32"):
        sandbox.start(["sleep", "60"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "load", [":(){ :|:& };:; sleep 600", "for i in $(seq 50); do (while :; do :; done) & done; wait"]
)
def test_under_a_fork_bomb_or_a_hog_all_still_answers(daemon, load):
    sandbox, neighbour = Sandbox.create(), Sandbox.create()
    sandbox.start(load)
    for _ in range(10):
        time.sleep(0.5)
        assert neighbour.run("echo here", timeout=10).stdout == "here\n"
        assert sandbox.info().state == "running", sandbox.info()
    assert sandbox.processes()[0].command == load
    sandbox.destroy()
    assert sandbox.info().state == "destroyed"


@pytest.mark.slow
def test_a_timeout_ends_a_fork_bomb(daemon):
    sandbox = Sandbox.create(processes=128)
    assert sandbox.run("bomb() { while :; do bomb & done; }; bomb", timeout=2).timed_out
    assert sandbox.run(runtime.LIST_PROGRAMS).stdout.split() == ["hutch-agent", "ps"]


@pytest.mark.slow
def test_a_full_host_queues_briefly_and_then_refuses(own_daemon):
    daemon = own_daemon("[pool]\nsize = 0\n[capacity]\nmax_sandboxes = 1\nqueue_timeout = 2\n")
    first = Sandbox.create()
    refused = daemon.http.post("/sandboxes")
    assert (refused.status_code, refused.headers["Retry-After"], refused.json()["code"]) == (503, "5", "host_full")
    assert refused.elapsed.total_seconds() >= 2
    with ThreadPoolExecutor(1) as threads:
        abandoned = threads.submit(Sandbox.create, name="queued")
        eventually(lambda: len(Sandbox.list()) == 2)
        Sandbox.get("queued").destroy()
        assert isinstance(abandoned.exception(), NotRunningError)
        queued = threads.submit(Sandbox.create)
        eventually(lambda: len(Sandbox.list()) == 2)
        first.destroy()
        assert queued.result().run("true").exit_code == 0


@pytest.mark.slow
def test_a_host_without_free_memory_refuses(own_daemon):
    own_daemon('[capacity]\nmemory_reserve = "4000T"\nqueue_timeout = 0\n')
    with pytest.raises(HostFullError, match="memory is free") as full:
        Sandbox.create()
    assert full.value.retry_after == 5
