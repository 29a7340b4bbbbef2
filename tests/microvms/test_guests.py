"""What holds for a guest with a kernel of its own."""

import re
import time
from pathlib import Path

import pytest
from support import runtime
from support.daemon import eventually

from hutch import ConflictError, NotRunningError, Sandbox
from hutch.runtimes.microvm import disk

pytestmark = [pytest.mark.slow, pytest.mark.microvm_only]
LIFT_THE_DISKS_LIMIT = "echo 0 >/sys/fs/ext4/vdb/reserved_clusters"


@pytest.mark.sample
def test_root_has_a_whole_linux_under_the_agent(sandbox):
    script = """
    cat /proc/1/comm; grep -cwE 'fuse|overlay|cgroup2' /proc/filesystems; mkdir /sys/fs/cgroup/mine
    mount -t tmpfs t /mnt; cd /mnt; mkdir l u w m; echo under >l/a
    mount -t overlay -o lowerdir=l,upperdir=u,workdir=w o m; cat m/a
    """
    assert sandbox.run(["sh", "-ec", script]).stdout == "hutch-agent\n3\nunder\n"
    assert sandbox.info().runtime == runtime.NAME
    assert sandbox.run("grep -cwE 'vmx|svm' /proc/cpuinfo").stdout == "0\n"


@pytest.mark.sample
def test_the_vmm_is_confined_after_a_restore_and_a_save(daemon, sandbox):
    def process_of(each):
        return Path("/proc", str(daemon.manifest_of(each)["instance"]["pid"]))

    (fork,) = sandbox.fork()
    owners = set()
    for each in (sandbox, fork):
        process = process_of(each)
        for thread in process.glob("task/*"):
            status = dict(re.findall(r"(\w+):\t(.*)", (thread / "status").read_text()))
            if not status["Name"].startswith("kvm-"):  # The host kernel's own.
                assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapPrm"], 16)) == ("2", "1", 0)
                owners |= {*status["Uid"].split(), *status["Gid"].split(), *status["Groups"].split()}
        assert re.search(r"Max file size +(\d+)", (process / "limits").read_text())[1] == str(disk.size_for(10 << 30))
        for kind in ("pid", "mnt", "net", "ipc"):
            assert (process / "ns" / kind).readlink() != Path("/proc/self/ns", kind).readlink()
        mounts = {words[1]: words[3][:2] for words in map(str.split, (process / "mounts").read_text().splitlines())}
        assert mounts == {"/": "rw", "/kit": "ro", "/image": "ro", "/disk": "rw", "/memory": "ro"}
        assert daemon.manifest_of(each)["cgroup"]["memory"].rpartition("/")[2] in (process / "cgroup").read_text()
    assert len(owners) == 2 and "0" not in owners


def test_not_even_root_gets_past_the_size_of_its_disk(daemon):
    sandbox = Sandbox.create(disk="32M")
    assert "No space left" in sandbox.run(f"{LIFT_THE_DISKS_LIMIT}; cat /dev/urandom >fill; sync").stderr
    assert 32 << 20 < sandbox.files.stat("fill").size < disk.size_for(32 << 20) < 100 << 20


def test_one_that_lifts_its_limit_is_stopped_before_it_fills_the_hosts_disk(small_host_disk, own_daemon):
    own_daemon('[pool]\nsize = 0\n[capacity]\ndisk_reserve = "550M"\n', parent=small_host_disk)
    sandbox = Sandbox.create(memory="128M")
    with pytest.raises(NotRunningError, match="went on writing"):
        sandbox.run(f"while :; do {LIFT_THE_DISKS_LIMIT}; head -c 20M /dev/zero >>fill; done")


def test_its_disk_and_its_link_have_rates(own_daemon):
    def seconds(work):
        started = time.monotonic()
        work()
        return time.monotonic() - started

    rates = 'disk_rate = "4M"\nnetwork_rate = "1M"'
    own_daemon(f'[pool]\nsize = 0\n[runtimes]\ndefault = "{runtime.NAME}"\nemulation = true\n{rates}\n')
    sandbox = Sandbox.create()
    assert seconds(lambda: sandbox.run("dd if=/dev/zero of=big bs=1M count=24 oflag=direct")) > 4
    assert seconds(lambda: sandbox.files.write("/dev/shm/in", bytes(6 << 20))) > 4
    assert seconds(lambda: sandbox.files.read("/dev/shm/in")) > 4


def test_its_hardware_keeps_its_size(sandbox):
    snapshot = sandbox.snapshot()
    for change in ({"memory": "2G"}, {"disk": "20G"}, {"cpus": 3}):
        with pytest.raises(ConflictError, match="which a microVM keeps"):
            snapshot.fork(**change)
    with pytest.raises(ConflictError, match="larger than this host"):
        Sandbox.create(memory="4T")
    assert snapshot.fork(cpus=1, processes=64)[0].run("cat /sys/fs/cgroup/commands/pids.max").stdout == "64\n"
    (larger,) = sandbox.snapshot(files_only=True).fork(memory="2G")
    assert int(larger.run("grep MemTotal /proc/meminfo").stdout.split()[1]) >= 2 << 20


def test_a_user_may_serve_on_port_80(sandbox):
    program = "import socket; socket.create_server(('', 80))"
    assert sandbox.run(["python3", "-c", program], user="user").exit_code == 0


def test_a_renamed_directory_of_the_image_and_what_lies_under_a_mount_are_among_its_files(sandbox):
    assert sandbox.run("mkdir m; echo under >m/a; mount -t tmpfs t m; echo over >m/b").exit_code == 0
    expected = sandbox.run("cd /etc/apt; find . -type f | sort | xargs md5sum").stdout
    assert sandbox.run(["python3", "-c", "import os; os.rename('/etc/apt', '/srv/apt')"]).exit_code == 0
    (copy,) = sandbox.snapshot(files_only=True).fork()
    assert copy.run("test ! -e /etc/apt && cd /srv/apt && find . -type f | sort | xargs md5sum").stdout == expected
    assert copy.run("cat m/*; grep -c $(hostname) /etc/hosts").stdout == "under\n1\n"


def test_forged_neighbours_take_no_place_in_the_hosts_table(daemon, sandbox):
    program = """
import socket
link = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
for last in range(1, 20):
    request = bytes.fromhex("0001 0800 0604 0001 020000000006") + bytes([198, 19, 0, last]) + bytes(6)
    link.sendto(request + socket.inet_aton("198.18.0.5"), ("eth0", 0x806, 0, 0, b"\\xff" * 6))
"""
    assert sandbox.run(["python3", "-c", program]).exit_code == 0
    neighbours = Path(f"/proc/{daemon.manifest_of(sandbox)['instance']['pid']}/net/arp").read_text()
    assert "198.18.0.6" in neighbours and "198.19.0." not in neighbours


def test_a_forged_address_reaches_nothing(daemon, sandbox):
    """The packets stay in the namespaces of the test's own daemon."""
    program = """
import socket, sys
for address in sys.argv[1:]:
    forged = socket.socket(type=socket.SOCK_DGRAM)
    forged.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
    forged.bind((address, 0))
    forged.sendto(b"x", ("198.18.0.1", 53))
"""
    table = "add table ip seen; add chain ip seen c { type filter hook prerouting priority raw; }"
    link = daemon.manifest_of(sandbox)["link"]["interface"]
    daemon.in_hub(
        "nft",
        f"{table}; add rule ip seen c iifname {link} udp dport 53 counter",
    )
    try:
        for addresses, count in ([daemon.address_of(Sandbox.create()), "198.18.0.1"], 0), (["198.18.0.6"], 1):
            assert sandbox.run(["python3", "-c", program, *addresses]).exit_code == 0
            eventually(lambda count=count: f"packets {count} " in daemon.in_hub("nft", "list table ip seen"))
    finally:
        daemon.in_hub("nft", "delete table ip seen")
