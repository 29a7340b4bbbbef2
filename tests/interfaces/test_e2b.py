"""E2B's own Python SDK, unmodified. `test_e2b_versions` runs these with 2.45 too."""

import asyncio
import io
import time
from datetime import UTC, datetime, timedelta

import e2b
import httpx
import pytest
from e2b import AsyncSandbox, PtySize, Sandbox, SandboxQuery, SandboxState, Template, Volume
from support import runtime
from support.daemon import eventually

import hutch

pytestmark = [pytest.mark.usefixtures("for_e2b"), pytest.mark.slow]


def out(box, command, **options):
    return box.commands.run(command, **{"timeout": 60 * runtime.PATIENCE} | options).stdout


def test_commands(daemon):
    box = Sandbox.create(envs={"A": "of the sandbox", "B": "hidden"})
    said = out(box, 'echo "$(id -un) $PWD $A $B $E2B_SANDBOX_ID"', envs={"B": "own"})
    assert said == f"user /home/user of the sandbox own {box.sandbox_id}\n"
    ids = out(box, "python3 -c 'import os; print(os.getresuid(), os.getresgid(), os.getgroups())'; ls /root 2>&1 || :")
    assert ids.startswith(f"{(1000,) * 3} {(1000,) * 3} [1000]\n") and "Permission denied" in ids
    assert (out(box, "pwd", user="root"), out(box, "pwd", cwd="/tmp")) == ("/root\n", "/tmp\n")
    assert out(box, "echo $PATH", envs={"PATH": "/own"}) == "/own\n"
    with pytest.raises(e2b.CommandExitException) as failed:
        box.commands.run("echo out; echo é >&2; exit 3")
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (3, "out\n", "é\n")
    for bad in ({"cwd": "/absent"}, {"user": "absent"}):
        with pytest.raises(e2b.InvalidArgumentException, match="absent"):
            box.commands.run("true", **bad)
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 600", timeout=0.5 * runtime.PACE)
    eventually(lambda: not box.commands.list())

    waiting = box.commands.run("wc -c", background=True, stdin=True, timeout=0)
    waiting.disconnect()
    assert [(each.pid, each.args[-1]) for each in box.commands.list()] == [(waiting.pid, "wc -c")]
    again = box.commands.connect(waiting.pid, timeout=0)
    box.commands.send_stdin(waiting.pid, "x" * (3 << 20))
    box.commands.close_stdin(waiting.pid)
    assert (again.wait().stdout, box.commands.kill(waiting.pid)) == (f"{3 << 20}\n", False)

    sleeping = box.commands.run("sleep 600", background=True, timeout=0)
    assert sleeping.kill()
    with pytest.raises(e2b.CommandExitException, match="-1"):
        sleeping.wait()


def test_a_terminal(box):
    terminal, screen = box.pty.create(PtySize(rows=24, cols=80), timeout=0), bytearray()
    box.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
    assert (terminal.wait(on_pty=screen.extend).exit_code, b"30 100" in screen) == (0, True)


@pytest.mark.qemu_sample
def test_sudo_is_for_the_default_user_of_these_sandboxes_alone(box):
    script = """
    echo in | sudo tee /etc/made; stat -c %U /etc/made
    sudo -u nobody id -un; A=1 sudo B=2 sh -c 'echo "$A$B $HOME $PWD $SUDO_USER"'; A=1 sudo -E printenv A
    sudo sh -c 'exit 7'; echo $?; sudo absent 2>&1
    sudo sleep 600 & until pgrep -x sleep >/dev/null; do :; done; kill $!; wait $!; echo $?
    """
    expected = "in\nroot\nnobody\n2 /root /home/user user\n1\n7\nsudo: absent: No such file or directory\n143\n"
    assert out(box, script) == expected
    command = box.commands.run("sudo sleep 600", background=True, timeout=0)
    eventually(lambda: out(box, "pgrep -xc sleep || :") == "1\n")
    command.kill()
    eventually(lambda: out(box, "pgrep -xc sleep || :") == "0\n")
    with pytest.raises(e2b.CommandExitException, match="may not use sudo"):
        box.commands.run("sudo id", user="nobody", cwd="/")
    assert hutch.Sandbox.create().run("sudo id || ls /run/hutch/sudo", user="user").stdout == ""


def test_files(box):
    files, content = box.files, bytes(range(256)) * 20_000
    assert files.write("a/b.bin", io.BytesIO(content)).path == "/home/user/a/b.bin"
    files.write("/opt/x/zipped", content, gzip=True, metadata={"by": "me"})
    files.write_files([{"path": name, "data": name} for name in ('a/é "q".txt', "a/c/d")])
    assert files.read("~/a/b.bin", format="bytes") == content == b"".join(files.read("/opt/x/zipped", format="stream"))
    assert (files.get_info("/opt/x/zipped").metadata, out(box, "stat -c %U /opt /opt/x")) == (
        {"by": "me"},
        "root\nuser\n",
    )
    listed = [(each.name, each.type.value, each.owner) for each in files.list("a", depth=2)]
    assert listed == [
        ("b.bin", "file", "user"),
        ("c", "dir", "user"),
        ("d", "file", "user"),
        ('é "q".txt', "file", "user"),
    ]
    assert (files.make_dir("new"), files.make_dir("new")) == (True, False)
    assert files.rename("a/c/d", "elsewhere/d").permissions == "-rw-r--r--"
    files.remove("a")
    assert (files.exists("a"), files.read("elsewhere/d")) == (False, "a/c/d")
    for missing in (files.read, files.list, files.get_info, files.watch_dir):
        with pytest.raises(e2b.FileNotFoundException):
            missing("absent")
    for wrong in (lambda: files.read("new"), lambda: files.write("new", ""), lambda: files.remove("")):
        with pytest.raises(e2b.InvalidArgumentException):
            wrong()

    watch = files.watch_dir("new", recursive=True)
    files.write("new/f", "first")
    assert [each.type.value for each in watch.get_new_events()] == ["create", "chmod", "write"]
    files.write("new/f", "second")
    files.remove("new/f")
    assert [(each.name, each.type.value) for each in watch.get_new_events()] == [("f", "write"), ("f", "remove")]
    watch.stop()


def test_signed_urls(box):
    Sandbox.create().files.write("page.html", "of another sandbox")
    assert httpx.post(box.upload_url("page.html"), files={"file": b"<script>"}).status_code == 200
    reply = httpx.get(url := box.download_url("page.html", use_signature_expiration=600))
    assert (reply.text, reply.headers["content-type"]) == ("<script>", "application/octet-stream")
    expired = box.download_url("page.html", use_signature_expiration=-5)
    for forged in (url.replace("page", "other"), f"{url}&username=root", f"{url}0", expired):
        assert httpx.get(forged).status_code == 401
    assert httpx.post(url, content=b"x").status_code == 401


def test_a_sandboxs_life():
    metadata = {"job": "a=b&c %", "not a tag": "{}\n" * 200}
    boxes = [Sandbox.create(metadata=metadata | {"n": str(n)}, timeout=3000) for n in range(3)]
    box, ids = boxes[0], [each.sandbox_id for each in boxes]
    assert hutch.Sandbox.get(box.sandbox_id).last_seen.tags == {"job": "a=b&c %", "n": "0"}
    native = hutch.Sandbox.create()
    pages, seen = Sandbox.list(SandboxQuery(metadata=metadata), limit=2), []
    while pages.has_next:
        seen.append([each.sandbox_id for each in pages.next_items()])
    assert seen == [[ids[2], ids[1]], [ids[0]]]
    assert box.get_metrics()[0].mem_total == 1 << 30

    counter = box.commands.run("sleep 6000", background=True, timeout=0)
    counter.disconnect()
    box.set_timeout(2 * runtime.PACE)
    assert (box.pause(), box.pause(), box.is_running()) == (True, False, False)
    time.sleep(2 * runtime.PACE)
    assert [each.sandbox_id for each in Sandbox.list(SandboxQuery(state=[SandboxState.PAUSED])).next_items()] == ids[:1]
    box = Sandbox.connect(box.sandbox_id, timeout=1000)
    assert abs(box.get_info().end_at - datetime.now(UTC) - timedelta(seconds=1000)) < timedelta(seconds=100)
    assert [each.pid for each in box.commands.list()] == [counter.pid]

    running = box.commands.run("sleep 600", background=True, timeout=0)
    assert (box.kill(), box.kill(), box.is_running(), Sandbox.kill(native.id)) == (True, False, False, False)
    with pytest.raises(e2b.TimeoutException):
        running.wait()
    for id in (box.sandbox_id, native.id):
        with pytest.raises(e2b.SandboxNotFoundException):
            Sandbox.connect(id)


def test_a_timeout_kills_or_pauses():
    doomed = Sandbox.create(timeout=runtime.PACE)
    kept = Sandbox.create(timeout=runtime.PACE, lifecycle={"on_timeout": "pause", "auto_resume": True})
    eventually(lambda: not doomed.is_running() and kept.get_info().state == SandboxState.PAUSED)
    assert out(kept, "echo awake") == "awake\n"
    (stopped := Sandbox.create()).pause()
    assert hutch.Sandbox.get(stopped.sandbox_id).resume().expires_at


def test_snapshots_and_forks(box):
    box.files.write("note", "old")
    hutch.Sandbox.get(box.sandbox_id).set_network({"allow": ["a.example.com"]})
    box.create_snapshot(name="Saved")
    box.files.write("note", "new")
    named, plain = box.create_snapshot(name="saved"), box.create_snapshot()
    assert [each.snapshot_id for each in box.list_snapshots().next_items()] == [plain.snapshot_id, named.snapshot_id]
    for copy in (Sandbox.create("saved"), Sandbox.create(plain.snapshot_id), *box.fork(count=2)):
        assert hutch.Sandbox.get(copy.sandbox_id).last_seen.network["allow"] == ["a.example.com"]
        assert out(copy, "sudo cat note; echo $E2B_SANDBOX_ID") == f"new{copy.sandbox_id}\n"
    assert (Sandbox.delete_snapshot(named.snapshot_id), Sandbox.delete_snapshot(named.snapshot_id)) == (True, False)
    with pytest.raises(e2b.SandboxException, match="'saved' was not found"):
        Sandbox.create("saved")


def test_port_hosts(box):
    def get(host, **headers):
        return httpx.get(f"http://127.0.0.1:{host.rpartition(':')[2]}/", headers={"Host": host, **headers})

    private = Sandbox.create(network={"allow_public_traffic": False})
    for each in (box, private):
        each.commands.run("python3 -m http.server -b 127.0.0.1 3000", background=True, timeout=0).disconnect()
    eventually(lambda: get(box.get_host(3000)).status_code == 200)
    token = {"e2b-traffic-access-token": private.traffic_access_token}
    eventually(lambda: get(private.get_host(3000), **token).status_code == 200)
    of_a_native_one = box.get_host(3000).replace(box.sandbox_id, hutch.Sandbox.create().id)
    assert (get(private.get_host(3000)).status_code, get(of_a_native_one).status_code) == (403, 403)
    box.pause()
    assert (get(box.get_host(3000)).status_code, box.is_running()) == (502, False)


def test_volumes():
    volume = Volume.create("data")
    volume.make_dir("/a/b", force=True)
    volume.write_file("/a/f", "from outside")
    with pytest.raises(e2b.VolumeException, match="exists"):
        volume.write_file("/a/f", "again")
    box = Sandbox.create(volume_mounts={"/data": volume})
    assert out(box, "cat /data/a/f; echo inside >/data/a/b/g") == "from outside"
    assert (volume.read_file("a/b/g"), volume.exists("../etc/passwd")) == ("inside\n", False)
    assert (volume.update_metadata("/a/f", mode=0o600, uid=5).mode, volume.get_info("/a/f").uid) == (0o600, 5)
    volume.remove("/a/f")
    out(box, "ln -s /etc/passwd /data/out; ln -s ../../.. /data/up")
    assert (volume.exists("/up/etc"), volume.write_file("/out", "not the sandbox's", force=True).path) == (
        False,
        "/out",
    )
    assert out(box, "head -c4 /etc/passwd; sudo rm -r /data/{out,up,etc}") == "root"
    box.kill()
    assert [each.path for each in Volume.connect(volume.volume_id).list("/", depth=3)] == ["/a", "/a/b", "/a/b/g"]
    volume.write_file("/large", bytes(32 << 20))
    next(reading := iter(volume.read_file("/large", format="stream")))
    volume.write_file("/meanwhile", "")
    assert (sum(map(len, reading)) > 0, [each.name for each in Volume.list()]) == (True, ["data"])
    assert (Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id), hutch.Sandbox.list()) == (
        True,
        False,
        [],
    )


def test_templates(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/index.html").write_text("served")
    (tmp_path / "it's $A").write_text("copied")
    template = (
        Template(file_context_path=tmp_path)
        .from_image("base")
        .set_envs({"A": 'say "$PATH"', "B": "two\nlines", "PATH": "/own:$PATH"})
        .run_cmd("sudo touch /etc/built && id -un >built-by")
        .copy("site", "/srv/site")
        .copy("it's $A", "odd", mode=0o600)
        .set_workdir("/srv/site")
        .set_start_cmd("python3 -m http.server 3000", e2b.wait_for_port(3000))
    )
    log = []
    Template.build(template, "site:v1", memory_mb=512, on_build_logs=lambda entry: log.append(entry.message))
    assert (any("sudo touch" in line for line in log), Template.exists("site"), Template.exists("no")) == (
        True,
        True,
        False,
    )
    box = Sandbox.create("site:v1")
    said = out(
        box, 'curl -s localhost:3000; echo " $PWD ${A%%/*} $B"; cat ~/built-by; stat -c "%U %a" ~/odd /etc/built'
    )
    assert said == 'served /srv/site say " two\nlines\nuser\nuser 600\nroot 644\n'
    assert (box.get_info().memory_mb, out(box, "echo $PATH").startswith("/own:/usr/local")) == (512, True)

    with pytest.raises(e2b.BuildException, match=r"(?s)exit code 3.*oops"):
        Template.build(Template().from_template("site:v1").run_cmd("echo oo''ps; exit 3"), "broken")
    with pytest.raises(e2b.BuildException, match="start command ended with exit code 4"):
        Template.build(Template().from_template("site:v1").set_start_cmd("exit 4", "false"), "broken")
    with pytest.raises(e2b.BuildException, match="absent: command not found"):
        Template.build(Template().from_template("site:v1").set_ready_cmd("absent"), "broken")
    assert Sandbox.delete_snapshot("site")
    assert ([each.name for each in hutch.Images().list()], hutch.Snapshot.list()) == (["base"], [])


def test_the_asynchronous_sdk():
    async def use():
        box, changes, lines = await AsyncSandbox.create(), asyncio.Queue(), []
        watch = await box.files.watch_dir("/tmp", changes.put_nowait, timeout=0)
        command = await box.commands.run("cat | tee /tmp/f", background=True, stdin=True, on_stdout=lines.append)
        await box.commands.send_stdin(command.pid, "typed")
        await box.commands.close_stdin(command.pid)
        assert ((await command.wait()).exit_code, lines, await box.files.read("/tmp/f")) == (0, ["typed"], "typed")
        assert (await changes.get()).name == "f"
        await watch.stop()
        assert (await box.pause(), await (await box.connect()).is_running(), await box.kill()) == (True, True, True)

    asyncio.run(use())
