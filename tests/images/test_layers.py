import gzip
import subprocess
import tarfile

import pytest
from support.oci import Image, busybox, entry, link, tar, with_a_shell

from hutch import BuildError, Images, InvalidError, Pools, Sandbox

pytestmark = pytest.mark.slow


def test_an_image_with_no_python_no_c_library_and_no_shell(load):
    load(Image(tar(("busybox", busybox()))))
    Pools().set("loaded", 1, wait=True)
    sandbox = Sandbox.create(image="loaded")
    sandbox.files.write("file", "written")
    assert sandbox.run(["/busybox", "cat", "file"], user="1234").stdout == "written"
    assert sandbox.run(["/busybox", "touch", "mine", "/tmp/mine"], user="1234").exit_code == 0
    result = sandbox.run("true")
    assert (result.exit_code, result.stderr) == (127, "hutch: /bin/sh: command not found\n")
    assert sandbox.fork()[0].files.read("file") == b"written"


def test_later_layers_replace_and_hide_and_the_result_is_a_sound_file_system(daemon, load):
    many = [(f"many/{number:0{1 + number % 230}}", b"") for number in range(1000)]
    many += [(f"many/{number:x<255}", b"") for number in range(100)]
    lower = tar(
        *(
            ("d/gone", b""),
            ("late/old", b""),
            ("d/replaced", b"old"),
            ("opaque/sub/old", b""),
            ("was-directory/file", b""),
            *many,
        ),
        *(
            ("d/secret", b"s3cret" * 100_000),
            ("real/first", b"linked"),
            link("real/second", "real/first", tarfile.LNKTYPE),
        ),
        *(
            link("alias", "real"),
            entry("d/device", tarfile.CHRTYPE),
            entry("d/owned", uid=70000, gid=5, mode=0o2640, mtime=86400),
        ),
    )
    upper = tar(
        *(("d/.wh.gone", b""), ("d/.wh.secret", b""), ("d/replaced", b"new"), ("d/.wh.replaced", b"")),
        *(("opaque/sub/new", b""), ("opaque/.wh..wh..opq", b""), ("was-directory", b"file"), ("alias/third", b"")),
        *(("late/new", b""), (".wh.late", b""), entry("null", tarfile.CHRTYPE), link("again", "null", tarfile.LNKTYPE)),
        ("zeros", bytes(3 << 20)),
    )
    before = set(daemon.home.glob("parts/*"))
    load(with_a_shell(lower, b"", upper))
    sandbox = Sandbox.create(image="loaded")
    listing = sandbox.run("find d late opaque real was-directory ! -type d", cwd="/").stdout.split()
    expected = "d/owned d/replaced late/new opaque/sub/new real/first real/second real/third was-directory"
    assert sorted(listing) == expected.split()
    assert (
        sandbox.run("cat d/replaced; stat -c ' %h' real/second; stat -c '%u %g %a %Y' d/owned", cwd="/").stdout
        == "new 2\n70000 5 2640 86400\n"
    )
    assert [each.name for each in sandbox.files.list("/many")] == sorted(name[5:] for name, _ in many)
    assert sandbox.run("rm -r /many", user="root").exit_code == 0
    assert sandbox.files.read("/zeros") == bytes(3 << 20)
    (rootfs,) = set(daemon.home.glob("parts/*")) - before
    assert b"s3cret" not in rootfs.read_bytes()
    subprocess.run(["fsck.erofs", "--extract", rootfs], check=True)


def test_a_hostile_layer_writes_nothing_outside_the_image(load, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "victim").write_text("host")
    up = "../" * 20
    layer = tar(
        *((f"{up}{outside}/dots", b"x"), (f"{outside}/absolute", b"x")),
        *(
            link("absolute", str(outside)),
            ("absolute/victim", b"guest"),
            link("relative", f"{up}{outside}"),
            ("relative/r", b"x"),
        ),
        *(link("run", str(outside)), link(".hutch", str(outside)), link("etc/hosts", f"{outside}/dots")),
    )
    load(with_a_shell(layer, tar(("absolute/.wh.r", b""))))
    sandbox = Sandbox.create(image="loaded")
    assert sandbox.files.read(f"{outside}/victim") == b"guest"
    assert [each.name for each in sandbox.files.list(outside)] == ["absolute", "dots", "hutch", "victim"]
    with pytest.raises(BuildError, match="hard link"):
        load(Image(tar(link("stolen", f"{up}{outside}/victim", tarfile.LNKTYPE))))
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"victim": "host"}


def mismatched():
    return Image(tar(("file", b"promised")), compress=lambda _: tar(("file", b"delivered")))


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (b"", "malformed"),
        (b"not an archive" * 100, "malformed"),
        (tar(("etc/passwd", b"")), "docker save"),
        (tar(("manifest.json", b"[{}, {}]")), "2 images"),
        (tar(("manifest.json", b'[{"Config": "../../etc/passwd", "Layers": []}]')), "lacks"),
        (tar(link("index.json", "/etc/passwd")), "malformed"),
        (tar(("index.json", b"[" * 100_000)), "malformed"),
        (mismatched(), "does not match its digest"),
        (Image(tar(("file", b"x" * 9000)), compress=lambda layer: gzip.compress(layer)[:-30]), "malformed"),
        (Image(tar(link("loop", "loop"), ("loop/file", b""))), "too many levels"),
        (Image(tar(("d/" * 300 + "file", b""))), "directories deep"),
        (Image(tar(("n" * 300, b""))), "cannot be a file's name"),
        (Image(tar(entry("file", pax_headers={"comment": "x" * (1 << 20)}))), "header that is too large"),
        (Image(entry("file", size=1 << 40)[0].tobuf(tarfile.GNU_FORMAT)), "larger than an image may be"),
        (Image(tar(), Env=["A=\0"]), "settings cannot be used"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_archive_is_refused_with_its_reason(load, archive, message):
    with pytest.raises(BuildError, match=message):
        load(archive)
    assert [image.name for image in Images().list()] == ["base"]


def test_an_archive_without_a_name_needs_one(load):
    with pytest.raises(InvalidError, match="give it a name"):
        load(Image(tar()), name=None)


def test_a_layer_that_expands_past_the_limit_is_cut_short(own_daemon, tmp_path):
    daemon = own_daemon('[pool]\nsize = 0\n[images]\nmax_size = "60M"\n')
    (tmp_path / "bomb").write_bytes(Image(*(tar((name, b"x" * (25 << 20))) for name in "abc")).oci_archive())
    with pytest.raises(BuildError, match="max_size"):
        Images().import_archive(tmp_path / "bomb", name="bomb")
    assert daemon.debris() == []
