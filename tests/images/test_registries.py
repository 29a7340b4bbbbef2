import base64
import json
import subprocess

import pytest
from support.daemon import HUTCH
from support.oci import MANIFEST, Image, digest, tar, with_a_shell

from hutch import BuildError, ConflictError, Images, NotFoundError, Pools, Sandbox
from hutch.images.base import ARCHITECTURE

pytestmark = pytest.mark.slow


def pull(registry, reference, **options):
    return Images().pull(reference, username=registry.username, password=registry.password, **options)


def test_a_pulled_images_settings_are_honoured(daemon, registry, tmp_path):
    settings = {"Env": ["PATH=/bin", "A=from=image", "B=image"], "WorkingDir": "/srv/app", "User": "app"}
    reference, said = registry.push("team/app", with_a_shell(tar(("srv/app/file", b"here")), **settings), "1.0"), []
    info = pull(registry, reference, progress=said.append)
    assert (info.name, info.user, info.workdir) == (reference, "app", "/srv/app")
    assert "Converting layer 2 of 2\n" in said
    sandbox = Sandbox.create(image=reference, env={"B": "sandbox"})
    assert (
        sandbox.run("echo $PWD $(id -u) $(id -g) $HOME $PATH $A $B").stdout
        == "/srv/app 500 600 /home/app /bin from=image sandbox\n"
    )
    assert (sandbox.run("id -u", user="root", cwd="..").stdout, sandbox.files.read("file")) == ("0\n", b"here")
    assert sandbox.fork()[0].run("id -u; cat file").stdout == "500\nhere"
    (tmp_path / "in").write_text("copied")
    done = daemon.cli(
        "run", "--image", reference, "--copy", "in", "--out", "out", "sh", "-c", "cat in >out", cwd=tmp_path
    )
    assert (done.stderr, (tmp_path / "out").read_text()) == ("", "copied")


def test_credentials_come_from_the_client_and_are_not_kept(daemon, registry, tmp_path):
    reference = registry.push("private", with_a_shell())
    for login in ({}, {"username": "tester", "password": "wrong"}):
        with pytest.raises(BuildError, match=r"Cannot pull.*(unauthorized|authentication required)"):
            Images().pull(reference, **login)
    done = daemon.cli(
        "image", "pull", reference, "--name", "one", "-u", "tester", "--password-stdin", input="made up\r\n"
    )
    assert (done.returncode, done.stdout) == (0, "one\n")
    auth = base64.b64encode(b"tester:made up")
    (tmp_path / "config.json").write_text(
        json.dumps({"auths": {f"http://{registry.host}/v1/": {"auth": auth.decode()}}})
    )
    again = daemon.cli("image", "pull", reference, "--name", "two", env={"DOCKER_CONFIG": str(tmp_path)})
    assert (again.stdout, "layer" in again.stderr) == ("two\n", False)
    assert Images().get("one").id == Images().get("two").id
    assert daemon.files_with("made up", auth) == []
    with pytest.raises(BuildError, match="manifest unknown"):
        pull(registry, f"{registry.host}/private:absent")


def test_this_hosts_platform_is_chosen_and_a_digest_pins(daemon, registry):
    images = {name: with_a_shell(tar(("which", name.encode())), architecture=name) for name in ("s390x", ARCHITECTURE)}
    manifests = []
    for name, image in images.items():
        registry.push("multi", image, name)
        manifests.append(image.describe(image.manifest, MANIFEST) | {"platform": {"os": "linux", "architecture": name}})
    kind = "application/vnd.oci.image.index.v1+json"
    index = json.dumps({"schemaVersion": 2, "mediaType": kind, "manifests": manifests}).encode()
    registry.put("multi", "latest", index, kind)
    pinned = pull(registry, f"{registry.host}/multi@{digest(index)}").name
    assert Sandbox.create(image=pinned).files.read("/which").decode() == ARCHITECTURE
    registry.push("multi", Image(*images[ARCHITECTURE].layers, architecture="s390x"), "same-layers")
    for tag in ("s390x", "same-layers"):
        with pytest.raises(BuildError, match="is for linux/s390x"):
            pull(registry, f"{registry.host}/multi:{tag}")


def test_a_replaced_image_leaves_no_stale_member_and_breaks_no_snapshot(daemon, registry):
    def publish(version):
        return pull(registry, registry.push("moving", with_a_shell(tar(("version", version))))).name

    Pools().set(name := publish(b"old"), 2, wait=True)
    old = Sandbox.create(image=name)
    snapshot = old.snapshot()
    old.pause()
    publish(b"new")
    assert Sandbox.create(image=name).files.read("/version") == b"new"
    Pools().set(name, 1, wait=True)
    warm = Sandbox.create(image=name)
    assert (warm.last_seen.warm, warm.files.read("/version")) == (True, b"new")
    Images().remove(name)
    daemon.report("gc")
    daemon.restart()
    with pytest.raises(NotFoundError, match="hutch image pull"):
        Sandbox.create(image=name)
    old.resume()
    assert [each.files.read("/version") for each in (old, *snapshot.fork(), *warm.fork())] == [b"old", b"old", b"new"]
    daemon.destroy_all()
    daemon.report("gc", "--all")
    assert len(list(daemon.home.glob("parts/*"))) == 2
    with pytest.raises(ConflictError, match="built in"):
        Images().remove("base")


def test_a_dockerfile_pulls_what_it_is_from(daemon, registry):
    reference = registry.push("parent", with_a_shell(Env=["INHERITED=yes"]))
    login = {registry.host: (registry.username, registry.password)}
    Images().build("child", dockerfile=f"FROM {reference}\nRUN echo $INHERITED >/made", credentials=login)
    assert Sandbox.create(image="child").files.read("/made") == b"yes\n"


def test_archives_as_skopeo_writes_them(daemon, registry, load, tmp_path):
    pull(registry, reference := registry.push("exported", Image(tar(("file", b"content")))))
    login = f"--src-creds={registry.username}:{registry.password}"
    for kind, options in (("docker-archive", []), ("oci-archive", ["--dest-compress-format=zstd"])):
        copy = [
            "skopeo",
            "--insecure-policy",
            "copy",
            "--src-tls-verify=false",
            login,
            *options,
            f"docker://{reference}",
        ]
        subprocess.run([*copy, f"{kind}:{tmp_path / kind}:acme/{kind}:2"], check=True, env=daemon.env)
        subprocess.run(["gzip", tmp_path / kind], check=True)
        done = daemon.cli("image", "import", "-", input=(tmp_path / f"{kind}.gz").read_bytes(), text=False)
        assert done.stdout.decode() == f"acme/{kind}:2\n", done.stderr
        assert Sandbox.create(image=f"docker.io/acme/{kind}:2").files.read("/file") == b"content"


def test_roots_own_logins_are_not_used(own_daemon, registry, tmp_path):
    """The daemon gets a mount namespace in which root's home is the test's."""
    reference, auth = registry.push("roots", Image(tar())), base64.b64encode(b"tester:made up").decode()
    (tmp_path / ".docker").mkdir()
    (tmp_path / ".docker/config.json").write_text(json.dumps({"auths": {registry.host: {"auth": auth}}}))
    (tmp_path / "passwd").write_text(f"root:x:0:0::{tmp_path}:/bin/sh\n")
    daemon = own_daemon(start=False)
    script = 'mount --bind "$0" /etc/passwd && exec "$@"'
    serve = ["unshare", "--mount", "sh", "-c", script, tmp_path / "passwd", HUTCH, "serve", "--detach"]
    subprocess.run(serve, env=daemon.env, check=True)
    with pytest.raises(BuildError, match=r"unauthorized|authentication required"):
        Images().pull(reference)
