import hashlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import runtime
from support.daemon import Daemon, eventually
from support.oci import Image, busybox, tar
from support.s3 import ENDPOINT, KEYS, S3
from support.traffic import refusals

from hutch import ConflictError, Images, InvalidError, Sandbox, UnflushedError

pytestmark = pytest.mark.slow
LOGIN = {"endpoint": ENDPOINT, **KEYS}


@pytest.fixture(scope="module")
def s3(world):
    with S3.running(world) as server:
        yield server


@pytest.fixture(scope="module")
def shared_daemon(world, s3):
    daemon = Daemon(f'[pool]\nsize = 1\n{world.settings()}default = "none"\n', world=world)
    daemon.start()
    yield daemon
    daemon.close()


def mounted(prefix, **options):
    return Sandbox.create(mounts={"/bucket": {"url": f"s3://store/{prefix}", **LOGIN}}, **options)


def succeed(sandbox, command, **options):
    done = sandbox.run(command, timeout=30 * runtime.PACE, **options)
    assert done.exit_code == 0, done.stderr
    return done.stdout


def events(sandbox, type):
    return [event.message for event in sandbox.history() if event.type == type]


def test_files_go_both_ways_and_destroy_flushes_them(daemon, s3):
    large, odd = random.Random(0).randbytes(20 << 20), "a b+c%2F&é=?#.txt"
    s3.put("both/in/large", large)
    s3.put("both/gone", b"x")
    sandbox = mounted("both")
    assert succeed(sandbox, "sha256sum </bucket/in/large", user="user").split()[0] == hashlib.sha256(large).hexdigest()
    succeed(
        sandbox, "cd /bucket; mkdir out; cp in/large out/copy; rm gone; mv in/large in/moved; echo 1 >a; echo 2 >>a"
    )
    sandbox.files.write(f"/bucket/{odd}", "odd")
    next(sandbox.start("exec 3>/bucket/open; echo unclosed >&3; echo; cat").output())
    sandbox.destroy()
    assert (s3.get("both/out/copy") == large, s3.get("both/in/moved") == large) == (True, True)
    assert [s3.get(f"both/{key}") for key in ("gone", "in/large", "a", "open")] == [
        None,
        None,
        b"1\n2\n",
        b"unclosed\n",
    ]
    assert mounted("both").files.read(f"/bucket/{odd}") == b"odd"


def test_renames_leave_nothing_behind(daemon, s3):
    sandbox = mounted("renamed")
    succeed(sandbox, "cd /bucket; echo old >f; mkdir d; for n in {1..40}; do echo $n >d/$n; sleep 0.005; done; mv d e")
    assert succeed(sandbox, "cd /bucket; echo newer >g; mv g f; cat f; cat e/* | sort -u | wc -l") == "newer\n40\n"
    sandbox.destroy()
    assert [s3.get(f"renamed/{key}") for key in ("f", "g")] == [b"newer\n", None]
    for number in range(1, 41):
        assert (s3.get(f"renamed/d/{number}"), s3.get(f"renamed/e/{number}")) == (None, b"%d\n" % number)


def test_a_file_is_replaced_again_and_again_from_one_name(daemon, s3):
    sandbox = mounted("replaced")
    script = "set -e; cd /bucket; for n in 1 2 3; do echo $n >new; mv new f; cat f; done; mkdir -p d/e; find d; rm -r d"
    assert succeed(sandbox, script) == "1\n2\n3\nd\nd/e\n"
    sandbox.destroy()
    assert [s3.get(f"replaced/{key}") for key in ("f", "new")] == [b"3\n", None]


def test_extended_attributes_and_links_are_lacking_rather_than_broken(daemon, s3):
    copy = "import shutil; shutil.copy2('a', 'c'); shutil.copy2('/etc/hosts', 'd')"
    script = f'set -e; exec 2>&1; cd /bucket; echo 1 >a; cp -a a b; python3 -c "{copy}"; ls -l >/dev/null; cat b c'
    done = (sandbox := mounted("attributes")).run(script)
    assert (done.exit_code, done.stdout) == (0, "1\n1\n")
    assert sandbox.run("cd /bucket; ln a e; ln -s a f").stderr.count("Operation not permitted") == 2


def test_what_others_wrote_meanwhile_is_not_lost_to_an_append(daemon, s3):
    sandbox = mounted("shared-log")
    succeed(sandbox, "echo 1 >>/bucket/log; echo 1 >>/bucket/other")
    snapshot = sandbox.snapshot()
    succeed(sandbox, "echo 2 >>/bucket/log; echo 3 >>/bucket/log")
    sandbox.restore(snapshot)
    succeed(sandbox, "echo 4 >>/bucket/log; echo 1 >/bucket/new")
    eventually(lambda: s3.get("shared-log/new"))
    s3.put("shared-log/new", b"one\ntwo\n")
    assert succeed(sandbox, "sleep 5; echo three >>/bucket/new; cat /bucket/new") == "one\ntwo\nthree\n"
    sandbox.destroy()
    assert (s3.get("shared-log/log"), s3.get("shared-log/new")) == (b"1\n2\n3\n4\n", b"one\ntwo\nthree\n")


def test_a_slow_upload_is_waited_for_unless_by_force(daemon, s3):
    patient, forced = (mounted(f"slow/{number}", network={"bandwidth": "100K"}) for number in range(2))
    for each in (patient, forced):
        succeed(each, "head -c 1000K /dev/zero >/bucket/a")
    forced.destroy(force=True)
    patient.destroy()
    assert (len(s3.get("slow/0/a")), events(forced, "writes_lost")) == (1000 << 10, ["the bucket never got /bucket/a"])


def test_a_writer_neither_hangs_a_mount_that_is_starting_nor_hangs_when_rclone_dies(daemon, s3, sandbox):
    sandbox.start("mkdir /bucket; while :; do date +%N >/bucket/a; date +%s.%N >/tmp/alive; sleep .02; done")
    sandbox.mount("/bucket", "s3://store/busy", **LOGIN)
    stop_then_kill = "pid=$(pgrep -f '[r]clone mount'); kill -STOP $pid; sleep .2; kill -9 $pid; date +%s.%N"
    killed_at = float(succeed(sandbox, stop_then_kill))
    eventually(lambda: float(sandbox.files.read("/tmp/alive") or 0) > killed_at + 1)
    eventually(lambda: sandbox.run("grep -q /bucket /proc/mounts && ls /bucket", timeout=10).stdout == "a\n")


def test_in_an_image_with_nothing_but_one_program(daemon, s3, tmp_path):
    (tmp_path / "image").write_bytes(Image(tar(("busybox", busybox()))).oci_archive())
    Images().import_archive(tmp_path / "image", name="bare")
    assert succeed(mounted("", image="bare"), ["/busybox", "cat", "/bucket/ready"], user="1234") == "x"


def test_a_listing_of_more_than_a_thousand(daemon, s3):
    for number in range(1100):
        s3.put(f"many/{number:04}", b"")
    assert succeed(mounted("many"), "ls /bucket").split() == [f"{number:04}" for number in range(1100)]


@pytest.mark.qemu_sample
def test_the_host_holds_the_guest_to_what_was_mounted(daemon, s3, sandbox):
    s3.put("shared/a", b"public")
    s3.put("private/a", b"private")
    sandbox.mount("/bucket", "s3://store/shared", read_only=True, **LOGIN)
    assert "Read-only file system" in sandbox.run("echo x >/bucket/b").stderr
    id = succeed(sandbox, "cat /proc/[0-9]*/cmdline").partition(":s3:")[2][:16]

    def ask(path, *options):
        return succeed(sandbox, ["curl", "-s", "--path-as-is", *options, f"198.18.0.1:9000/{id}{path}"])

    assert ask("/shared/a") == "public"
    for outside in ("/private/a", "/shared/../private/a", "/shared%2F..%2Fprivate/a", "?prefix=", "/shared/a?acl"):
        assert "AccessDenied" in ask(outside)
    assert "read-only" in ask("/shared/b", "-X", "PUT", "-d", "x")
    assert "it is outside what was mounted" in refusals(sandbox)[0]
    sandbox.unmount("/bucket")
    assert ("not mounted" in ask("/shared/a"), sandbox.files.list("/bucket"), sandbox.info().mounts) == (True, [], {})


def test_a_mount_survives_a_pause_a_fork_a_restart_and_a_careless_kill_and_its_keys_stay_outside(daemon, s3):
    sandbox = mounted("lasting")
    succeed(sandbox, "echo before >/bucket/before")
    assert (sandbox.pause().unflushed, s3.get("lasting/before")) == ([], b"before\n")
    daemon.restart()
    sandbox.resume()
    (fork,), snapshot = sandbox.fork(), sandbox.snapshot()
    daemon.restart()
    sandbox.run("echo killed >/bucket/killed; kill -9 -1")
    eventually(lambda: s3.get("lasting/killed") == b"killed\n")
    for each in (sandbox, fork, Sandbox.create(snapshot=snapshot)):
        succeed(each, f"cp /bucket/before /bucket/{each.id}")
        each.unmount("/bucket")
        assert s3.get(f"lasting/{each.id}") == b"before\n"
    sandbox.restore(snapshot)
    assert sandbox.files.read("/bucket/before") == b"before\n"
    assert daemon.files_with(*KEYS.values()) == []
    assert not any(key in daemon.http.get("/sandboxes?destroyed=true").text for key in KEYS.values())


def test_wrong_keys_and_the_like_are_refused_and_change_nothing(daemon, s3, sandbox):
    for url, wrong, why in [
        ("s3://store", {"secret_key": "wrong"}, "SignatureDoesNotMatch"),
        ("s3://store", {"access_key": "WRONG"}, "InvalidAccessKeyId"),
        ("s3://absent", {}, "NoSuchBucket"),
        ("s3://store/../a", {}, "must not have"),
        ("s3://store", {"secret_key": None}, "both access_key and secret_key"),
    ]:
        with pytest.raises(InvalidError, match=why):
            sandbox.mount("/bucket", url, **LOGIN | wrong)
    with pytest.raises(ConflictError, match=r"Cannot reach 127\.0\.0\.1:9"):
        Sandbox.create(mounts={"/bucket": {"url": "s3://store", **LOGIN, "endpoint": "http://127.0.0.1:9"}})
    assert (sandbox.info().mounts, [each.id for each in Sandbox.list()]) == ({}, [sandbox.id])
    sandbox.mount("/bucket", "s3://store", **LOGIN)
    with pytest.raises(InvalidError, match="SignatureDoesNotMatch"):
        sandbox.mount("/bucket", "s3://store", **LOGIN | {"secret_key": "wrong"})
    assert sandbox.files.read("/bucket/ready") == b"x"


def test_an_outage_loses_nothing_and_hides_nothing(daemon, s3):
    sandboxes = [mounted(f"outage/{number}", lease=600) for number in range(6)]
    unmounted, paused, destroyed, restored, expiring, holding = sandboxes
    snapshot, holder = restored.snapshot(), holding.start("exec 3>/bucket/a; echo precious >&3; echo; cat")
    next(holder.output())
    holders = [each.start("exec 3>/bucket/a; echo; cat >&3") for each in sandboxes[:-1]]
    for process in holders:
        next(process.output())
    with s3.outage(), ThreadPoolExecutor(4) as threads:
        for process in holders:
            process.write("precious\n")
            process.close_stdin()
            process.wait()
        expiring.extend(0.01)
        acts = [lambda: unmounted.unmount("/bucket"), destroyed.destroy, lambda: restored.restore(snapshot)]
        refused = [threads.submit(act) for act in (*acts, holding.destroy)]
        assert paused.pause().unflushed == ["/bucket/a"]
        for attempt in refused:
            with pytest.raises(UnflushedError, match="/bucket/a"):
                attempt.result()
        assert eventually(lambda: events(expiring, "writes_lost")) == ["the bucket never got /bucket/a"]
    assert (destroyed.info().lease, holder.info().exit_code) == (None, None)
    assert "cannot reach 127.0.0.1:8333" in events(destroyed, "bucket_failed")[0]
    unmounted.unmount("/bucket")
    list(ThreadPoolExecutor(6).map(Sandbox.destroy, sandboxes))
    assert [s3.get(f"outage/{number}/a") for number in range(6)] == [*[b"precious\n"] * 4, None, b"precious\n"]


def test_the_command_line(daemon, s3):
    env = {"AWS_ACCESS_KEY_ID": KEYS["access_key"], "AWS_SECRET_ACCESS_KEY": KEYS["secret_key"]}
    env["AWS_ENDPOINT_URL"] = ENDPOINT
    assert daemon.cli("run", "--mount", "s3://store/cli:/b", "sh", "-c", "echo 1 >/b/a", env=env).returncode == 0
    daemon.cli("create", "--name", "box")
    assert "AWS_ACCESS_KEY_ID" in daemon.cli("mount", "box", "s3://store/cli", "/b").stderr
    assert daemon.cli("mount", "box", "s3://store/cli/", "/b/:ro", env=env).returncode == 0
    assert daemon.cli("mount", "box").stdout.split()[4:] == ["/b", "s3://store/cli", ENDPOINT, "read"]
    assert daemon.cli("exec", "box", "cat", "/b/a").stdout == "1\n"
    daemon.cli("exec", "-d", "-w", "/b", "box", "sleep", "100")
    assert "is in use" in daemon.cli("unmount", "box", "/b").stderr
    assert daemon.cli("unmount", "--force", "box", "/b").returncode == 0
