"""Choosing a runtime, and getting what it needs."""

import contextlib
import hashlib
import io
import subprocess
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from support import runtime
from support.daemon import HUTCH

from hutch import ConflictError, HostError, InvalidError, Sandbox, Task
from hutch.runtimes.firecracker.install import RELEASE, download


@contextlib.contextmanager
def releases(directory, checksum=None):
    """A server on loopback, laid out as the makers' releases are."""
    edition = f"v{RELEASE}-x86_64"
    (directory := directory / "site" / f"v{RELEASE}").mkdir(parents=True)
    with tarfile.open(archive := directory / f"firecracker-{edition}.tgz", "w:gz") as release:
        for name in ("firecracker", "jailer", "seccompiler-bin"):
            (member := tarfile.TarInfo(f"release-{edition}/{name}-{edition}")).size = len(name)
            release.addfile(member, io.BytesIO(name.encode()))
    checksum = checksum or hashlib.sha256(archive.read_bytes()).hexdigest()
    archive.with_suffix(".tgz.sha256.txt").write_text(f"{checksum}  {archive.name}\n")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory.parent)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_release_of_firecracker_gives_its_two_programs(tmp_path):
    (out := tmp_path / "out").mkdir()
    with releases(tmp_path) as url:
        download(url, out)
    found = {file.name: (file.read_text(), file.stat().st_mode & 0o777) for file in out.iterdir()}
    assert found == {name: (name, 0o755) for name in ("firecracker", "jailer")}


def test_one_that_does_not_match_its_checksum_or_is_not_there_gives_none(tmp_path):
    (out := tmp_path / "out").mkdir()
    with releases(tmp_path, "0" * 64) as url:
        for place, complaint in ((url, "published checksum"), (f"{url}/elsewhere", "404.*/usr/local/bin")):
            with pytest.raises(HostError, match=complaint):
                download(place, out)
    assert not list(out.iterdir())


@pytest.mark.slow
def test_without_kvm_a_microvm_is_refused_with_the_reason_and_nothing_takes_its_place(own_daemon):
    daemon = own_daemon("[pool]\nsize = 0\nspares = 0\n[runtimes]\n", start=False)
    hide = "mount -t tmpfs dev /dev && mknod /dev/null c 1 3"  # In a mount namespace of the test's own.
    for name in ("firecracker", "qemu"):
        script = f"{hide} && exec {HUTCH} setup --runtime {name}"
        done = subprocess.run(
            ["unshare", "--mount", "sh", "-c", script], env=daemon.env, capture_output=True, text=True
        )
        assert (done.returncode, "needs KVM" in done.stderr, "no /dev/kvm" in done.stderr) == (125, True, True)


@pytest.mark.slow
@pytest.mark.microvm_only
def test_runtimes_run_side_by_side_and_files_go_from_one_to_another(own_daemon):
    daemon = own_daemon("[pool]\nsize = 1\n[runtimes]\nemulation = true\n")
    usual, chosen = Sandbox.create(), Sandbox.create(runtime=runtime.NAME)
    assert [(each.info().runtime, "gVisor" in each.run("dmesg").stdout) for each in (usual, chosen)] == [
        ("gvisor", True),
        (runtime.NAME, False),
    ]
    chosen.files.write("note", "from a microVM")
    agent, elsewhere = (
        {"kind": "command", "command": "uname -v >kernel"},
        {"snapshot": chosen.snapshot().id, "runtime": "gvisor"},
    )
    with pytest.raises(ConflictError, match=f"saved on {runtime.NAME}"):
        Sandbox.create(**elsewhere)
    with pytest.raises(InvalidError, match=f"saved on {runtime.NAME}"):
        Task.submit({"agent": agent, "sandbox": elsewhere})
    files = chosen.snapshot(files_only=True)
    daemon.restart()
    copies = [Sandbox.create(snapshot=files), Sandbox.create(snapshot=files, runtime="gvisor")]
    found = [(each.info().runtime, each.files.read("note")) for each in (chosen, *copies)]
    assert found == [(name, b"from a microVM") for name in (runtime.NAME, runtime.NAME, "gvisor")]
    (task := Task.submit({"agent": agent, "sandbox": {"runtime": runtime.NAME}})).wait()
    assert b"Debian" in task.artifact()
