import errno
import io
import os
import stat
import subprocess

import pytest
from support.daemon import eventually

from hutch import FileError, HutchError, TooLargeError


def listing(command_output):
    return sorted(command_output.splitlines())


DESCRIBE = r"""
    find . -mindepth 1 -type f -printf '%p %m %n %Ts %s\n' -o -type l -printf '%p %Ts %l\n' -o -printf '%p %m\n' |
    cat -v
"""


def test_what_is_written_is_read_back(sandbox):
    data = os.urandom(3_500_000)
    for content in (data, io.BytesIO(data), iter([data[:10], b"", data[10:]])):
        sandbox.files.write("/new/dir/file", content)
        assert sandbox.files.read("/new/dir/file") == data
    assert b"".join(sandbox.files.stream("/new/dir/file", 3_000_000)) == data[3_000_000:]
    for name, text in (("naïve &?#%20+.txt", "é"), ("empty", ""), (os.fsdecode(b"\xff"), "x")):
        sandbox.files.write(name, text)
        assert sandbox.files.read(f"/workspace/{name}") == text.encode()
        assert name in [entry.name for entry in sandbox.files.list()]
    with pytest.raises(TooLargeError):
        sandbox.files.read("/new/dir/file", max_size=100)


def test_a_write_that_is_cut_short_changes_nothing(sandbox):
    def failing():
        yield bytes(3 << 20)
        eventually(lambda: len(sandbox.files.list()) > 1)
        assert sandbox.files.read("file") == b"old"
        raise KeyError

    sandbox.files.write("file", "old")
    with pytest.raises(KeyError):
        sandbox.files.write("file", failing())
    eventually(lambda: sandbox.run("ls -A; cat file").stdout == "file\nold")


def test_a_write_keeps_the_mode_the_owner_and_links(sandbox):
    sandbox.files.write("bin/script", "old", mode=0o750, user="user")
    sandbox.files.symlink("bin/script", "link")
    sandbox.files.write("link", "new")
    assert sandbox.run("stat -c '%a %U' bin bin/script; cat bin/script").stdout == "755 user\n750 user\nnew"
    assert sandbox.files.readlink("link") == "bin/script"


def test_a_write_as_a_user_has_only_that_users_rights(sandbox):
    sandbox.run("ln -s /etc/passwd input; ln -s /etc dir", user="user")
    for path in ("input", "dir/new"):
        with pytest.raises(PermissionError):
            sandbox.files.write(path, "mine", user="user")
    sandbox.files.write("/etc/still-root", "")
    assert sandbox.run("stat -c %U:%G /etc/passwd /etc/still-root; id -G").stdout == "root:root\nroot:root\n0\n"


def test_each_operation_does_what_its_name_says(sandbox):
    files = sandbox.files
    files.mkdir("a/b", mode=0o700)
    files.mkdir("a/b")
    files.write("a/b/file", "0123456789")
    files.truncate("a/b/file", 4)
    files.chmod("a/b/file", 0o640)
    files.symlink("b/file", "a/link")
    files.copy("a", "c")
    files.chown("c", "user:adm", recursive=True)
    files.rename("c/b/file", "c/moved")
    files.remove("a", recursive=True)
    assert not files.exists("a")
    found = [(e.name, e.type, e.mode, e.uid, e.gid, e.target) for e in files.list("c")]
    assert found == [
        ("b", "directory", 0o700, 1000, 4, None),
        ("link", "symlink", 0o777, 1000, 4, "b/file"),
        ("moved", "file", 0o640, 1000, 4, None),
    ]
    assert (files.stat("c/moved").size, files.read("c/moved")) == (4, b"0123")
    assert files.stat("/bin", follow=True).type == "directory"


def test_errors_are_pythons_own(sandbox):
    files = sandbox.files
    sandbox.run("mkdir -p full/dir; touch file; mkfifo pipe")
    for attempt, kind, number in [
        (lambda: files.read("absent"), FileNotFoundError, errno.ENOENT),
        (lambda: files.download("absent", "/nonexistent/x"), FileNotFoundError, errno.ENOENT),
        (lambda: files.upload("/nonexistent", "x"), FileNotFoundError, errno.ENOENT),
        (lambda: files.copy("absent", "new/copy"), FileNotFoundError, errno.ENOENT),
        (lambda: files.read("full"), IsADirectoryError, errno.EISDIR),
        (lambda: files.write("full", "x"), IsADirectoryError, errno.EISDIR),
        (lambda: files.write("file/below", "x"), NotADirectoryError, errno.ENOTDIR),
        (lambda: files.list("file"), NotADirectoryError, errno.ENOTDIR),
        (lambda: files.mkdir("file"), FileExistsError, errno.EEXIST),
        (lambda: files.remove("full"), OSError, errno.ENOTEMPTY),
        (lambda: files.copy("full", "full/dir/again"), OSError, errno.EINVAL),
        (lambda: files.readlink("file"), OSError, errno.EINVAL),
        (lambda: files.mkdir("a/" * 1500), OSError, errno.ENAMETOOLONG),
        (lambda: files.truncate("file", "100G") or files.read("file"), OSError, errno.EFBIG),
        (lambda: files.read("pipe"), OSError, errno.EINVAL),
        (lambda: files.read("/dev/zero"), OSError, errno.EINVAL),
    ]:
        with pytest.raises(kind) as raised:
            attempt()
        assert isinstance(raised.value, HutchError)
        assert raised.value.errno == number


@pytest.mark.slow
def test_a_large_directory_is_listed_whole(sandbox):
    sandbox.run("seq -w 9000 | xargs touch")
    assert [entry.name for entry in sandbox.files.list()] == [f"{n:04}" for n in range(1, 9001)]


@pytest.mark.sample
def test_a_tree_goes_both_ways_with_its_modes_times_and_links(sandbox, tmp_path):
    (source := tmp_path / "source").mkdir()
    build = r"""
        mkdir -p deep/er empty locked; head -c 3M /dev/urandom >deep/er/big; echo hi >"sp ace$(printf '\377')"
        touch -d 2001-02-03 locked/old; chmod 555 locked; echo '#!/bin/sh' >run; chmod 751 run; ln run deep/hard
        ln -s /absent dangling; ln -s deep/er dir-link
    """
    subprocess.run(build, shell=True, cwd=source, check=True)
    expected = listing(subprocess.check_output(DESCRIBE, shell=True, cwd=source, text=True))
    os.mkfifo(source / "pipe")
    reports = []
    sent = sandbox.files.upload(source, "/there/tree", progress=lambda *report: reports.append(report))
    assert (sent.skipped, reports[-1]) == (1, (sent.bytes, sent.bytes))
    assert listing(sandbox.run(DESCRIBE, cwd="/there/tree").stdout) == expected
    for _ in range(2):
        sandbox.files.download("/there/tree", back := tmp_path / "back", progress=lambda *r: reports.append(r))
        assert listing(subprocess.check_output(DESCRIBE, shell=True, cwd=back, text=True)) == expected
    assert reports[-1] == (sent.bytes, sent.bytes)
    assert (back / "deep/er/big").read_bytes() == (source / "deep/er/big").read_bytes()


def test_a_file_of_the_kernels_is_downloaded_though_it_has_no_size(sandbox, tmp_path):
    sandbox.files.download("/proc/version", tmp_path / "version")
    assert (tmp_path / "version").read_text() == sandbox.run("cat /proc/version").stdout != ""


def test_a_single_file_goes_into_a_directory_or_becomes_the_path(sandbox, tmp_path):
    (tmp_path / "one").write_text("1")
    for destination in ("/tmp", "new/", "renamed"):
        sandbox.files.upload(tmp_path / "one", destination, user="user")
    assert sandbox.run("stat -c %U /tmp/one new new/one renamed").stdout == "user\n" * 4
    with pytest.raises(IsADirectoryError, match="end it with /"):
        sandbox.files.download("renamed", tmp_path)
    sandbox.files.download("renamed", f"{tmp_path}/")
    sandbox.files.download("renamed", tmp_path / "other")
    sandbox.files.download(".", f"{tmp_path}/all/")
    assert sorted(os.listdir(tmp_path / "all")) == ["new", "renamed"]
    assert (tmp_path / "renamed").read_text() == (tmp_path / "other").read_text() == "1"


def test_a_download_stays_in_its_destination_whatever_links_the_guest_made(sandbox, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "victim").write_text("untouched")
    destination = tmp_path / "destination"
    sandbox.run(f"mkdir out; ln -s {outside} out/dir; ln -s {outside}/victim out/file")
    sandbox.files.download("out", destination)
    sandbox.run("rm out/*; mkdir out/dir; echo evil | tee out/file out/dir/victim; chmod 6777 out/file out")
    with pytest.raises(FileError, match="is a link"):
        sandbox.files.download("out/dir", destination / "dir")
    with pytest.raises(FileError, match="is a link"):
        sandbox.files.download("out/file", "file", within=destination)
    with pytest.raises(FileError):
        sandbox.files.download("out/dir/victim", "dir/victim", within=destination)
    sandbox.files.download("out", destination)
    assert [(path.name, path.read_text()) for path in outside.iterdir()] == [("victim", "untouched")]
    assert (destination / "dir/victim").read_text() == "evil\n"
    assert stat.S_IMODE((destination / "file").lstat().st_mode) == 0o777
    assert stat.S_IMODE(destination.stat().st_mode) == 0o755


def test_a_resumed_read_refuses_a_file_that_has_changed(daemon, sandbox):
    sandbox.files.write("file", "first")
    path = f"/sandboxes/{sandbox.id}/files/content"
    query = {"path": "file", "offset": 2}
    query["version"] = daemon.http.get(path, params=query).headers["Hutch-Version"]
    assert daemon.http.get(path, params=query).content == b"rst"
    sandbox.files.write("file", "other")
    assert daemon.http.get(path, params=query).json()["errno"] == "ESTALE"


def test_a_watch_sees_changes_in_new_directories_too(sandbox):
    with sandbox.files.watch("/workspace", recursive=True) as watch:
        sandbox.run("mkdir -p a/b; echo 1 >a/b/early; sleep .3; echo 2 >>a/b/early; mv a/b/early a/late; rm a/late")
        seen = []
        while ("removed", "/workspace/a/late") not in seen:
            seen.append((lambda event: (event.type, event.path))(next(watch)))
    early = "/workspace/a/b/early"
    assert {("created", early), ("modified", early), ("moved_from", early), ("moved_to", "/workspace/a/late")} <= set(
        seen
    )


def test_a_watch_ends_with_its_directory(sandbox):
    sandbox.files.mkdir("dir")
    with sandbox.files.watch("./dir/") as watch:
        sandbox.files.remove("dir")
        assert [(event.type, event.path) for event in watch][-1] == ("removed", "/workspace/dir")


def test_a_copy_never_replaces_a_device_or_a_pipe(sandbox, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(FileError, match="Not a regular file"):
        sandbox.files.upload(__file__, "/dev/null")
    with pytest.raises(FileError, match="Not a regular file"):
        sandbox.files.download("/etc/hosts", tmp_path / "pipe")


def test_a_watch_on_a_file_outlives_its_replacement(sandbox):
    sandbox.files.write("file", "0")
    with sandbox.files.watch("file") as watch:
        sandbox.files.write("file", "1")
        sandbox.run("touch other; rm file")
        events = [next(watch)]
        while events[-1].type != "removed":
            events.append(next(watch))
    assert events[0].type == "moved_to"
    assert {event.path for event in events} == {"/workspace/file"}
