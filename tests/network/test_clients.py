"""Real clients against real servers, with no settings in the sandbox: directly, and behind a company's proxy."""

import base64
import hashlib
import importlib.metadata
import io
import json
import os
import subprocess
import tarfile
import zipfile

import asyncssh
import pytest
from support import runtime
from support.daemon import eventually
from support.programs import debian_program, from_conda_forge, running, with_debians_libc
from support.traffic import REACHED, curl, outcomes, refusals
from support.world import LAN, WEB

from hutch import BuildError, Images, Sandbox, Secrets
from hutch.host import packages as packages_of_the_host

pytestmark = pytest.mark.slow
NOBODY = 65534
VALUE = "made-up-token-0123"
FETCH = """
const headers = {Authorization: process.env.KEY}
fetch("https://api.example.com/mirror", {headers}).then(reply => reply.text()).then(console.log)
"""


def succeed(sandbox, command, **options):
    done = sandbox.run(command, timeout=90 * runtime.PACE, **options)
    assert done.exit_code == 0, done.stdout + done.stderr
    return done.stdout


def publish_wheel(index, name, files):
    (directory := index / name).mkdir(parents=True)
    with zipfile.ZipFile(directory / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
        for path, content in files.items():
            wheel.writestr(path, content)
        wheel.writestr(f"{name}-1.0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
        wheel.writestr(f"{name}-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.0.dist-info/RECORD", "")


def publish_npm_package(registry):
    registry.mkdir()
    with tarfile.open(registry / "greet.tgz", "w:gz") as package:
        for name, text in {"package.json": '{"name":"greet","version":"1.0.0"}', "index.js": "console.log(42)"}.items():
            (entry := tarfile.TarInfo(f"package/{name}")).size = len(text)
            package.addfile(entry, io.BytesIO(text.encode()))
    version = {"name": "greet", "version": "1.0.0", "dist": {"tarball": "https://a.example.com/files/npm/greet.tgz"}}
    (registry / "greet").write_text(json.dumps({"dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}))


def publish_deb(archive):
    (archive / "greet/DEBIAN").mkdir(parents=True)
    control = "Package: greet\nVersion: 1.0\nArchitecture: all\nMaintainer: Tests\nDescription: Greets\n"
    (archive / "greet/DEBIAN/control").write_text(control)
    (archive / "greet/greeting").write_text("42")
    subprocess.run(["dpkg-deb", "-Zgzip", "--build", archive / "greet"], check=True, capture_output=True)
    deb = (archive / "greet.deb").read_bytes()
    digest = hashlib.sha256(deb).hexdigest()
    (archive / "Packages").write_text(f"{control}Filename: ./greet.deb\nSize: {len(deb)}\nSHA256: {digest}\n")


@pytest.fixture(scope="module", autouse=True)
def packages(world):
    www = world.site.directory
    publish_wheel(www / "simple", "greet", {"greet.py": "print(42)"})
    publish_npm_package(www / "npm")
    publish_deb(www / "debian")
    script = "git init -q w; git -C w commit -qm first --allow-empty; git clone -q --bare w r.git; cd r.git"
    who = {f"GIT_{role}_{what}": "tests" for role in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
    subprocess.run(f"{script}; git update-server-info", shell=True, cwd=www, check=True, env=who | {"PATH": os.defpath})


def with_node(sandbox):
    sandbox.files.upload(from_conda_forge("nodejs=26"), "/opt/node")
    return {"PATH": "/opt/node/bin:/usr/bin:/bin"}


def test_pip_apt_and_git(world, daemon):
    Secrets().set("TOKEN", VALUE, hosts=["git.example.com"])
    sandbox = Sandbox.create(network={"allow": ["*.example.com"]}, secrets=["TOKEN"])
    pip = "pip install -q --disable-pip-version-check -i https://a.example.com/files/simple greet; python3 -m greet"
    assert succeed(sandbox, pip) == "42\n"
    sandbox.files.remove("/etc/apt/sources.list.d/debian.sources")
    sandbox.files.write("/etc/apt/sources.list", "deb [trusted=yes] http://a.example.com/files/debian ./\n")
    succeed(sandbox, "apt-get update && apt-get install -y greet")
    assert sandbox.files.read("/greeting") == b"42"
    succeed(sandbox, "git clone https://a.example.com/files/r.git plain")
    succeed(sandbox, 'git clone "https://me:$TOKEN@git.example.com/private/r.git" private')
    assert world.site.requests[-1]["authorization"] == "Basic " + base64.b64encode(f"me:{VALUE}".encode()).decode()
    assert succeed(sandbox, "git -C plain log --format=%s; git -C private log --format=%s") == "first\nfirst\n"


def test_npm_and_nodes_fetch(world, daemon):
    Secrets().set("KEY", VALUE, hosts=["api.example.com"])
    sandbox = Sandbox.create(network={"allow": ["*.example.com"]}, secrets=["KEY"])
    env = with_node(sandbox)
    succeed(sandbox, "npm install --no-audit --registry https://a.example.com/files/npm greet", env=env)
    assert succeed(sandbox, "node node_modules/greet", env=env) == "42\n"
    assert succeed(sandbox, ["node", "-e", FETCH], env=env) == "*" * len(VALUE) + "\n"
    assert world.site.requests[-1]["authorization"] == VALUE


def test_git_over_ssh(world, daemon):
    class Open(asyncssh.SSHServer):
        def begin_auth(self, username):
            return False

    async def upload_pack(session):
        command = ["git", "upload-pack", world.site.directory / "r.git"]
        git = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
        await session.redirect(stdin=git.stdin, stdout=git.stdout)
        await session.stdout.drain()
        session.exit(await world.loop.run_in_executor(None, git.wait))

    async def serve():
        options = {"server_host_keys": [asyncssh.generate_private_key("ssh-ed25519")], "encoding": None}
        listener = world.listen("outside", 22)
        return await asyncssh.listen(sock=listener, server_factory=Open, process_factory=upload_pack, **options)

    server, sandbox = world.call(serve()), Sandbox.create(network={"allow": ["git.example.com:22"]})
    env = {"GIT_SSH_COMMAND": "ssh -o StrictHostKeyChecking=accept-new"}
    assert succeed(sandbox, "git clone -q git@git.example.com:r.git && git -C r log --format=%s", env=env) == "first\n"
    world.loop.call_soon_threadsafe(server.close)


def test_a_database_driver(world, daemon):
    programs, data = from_conda_forge("postgresql") / "bin", world.directory / "postgres"
    data.mkdir(mode=0o700)
    os.chown(data, NOBODY, NOBODY)
    as_nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    world.run("outside", *as_nobody, programs / "initdb", "-NU", "me", data, capture_output=True, cwd="/", env={})
    (data / "pg_hba.conf").write_text("host all all all trust\n")
    command = [*world.prefix("outside"), *as_nobody, programs / "postgres", "-D", data, "-h", LAN, "-k", ""]
    sandbox = Sandbox.create(network={"allow": [f"{LAN}:5432", "lan.example.net:5432"]})
    for package in ("pg8000", "scramp", "asn1crypto", "python-dateutil"):
        for top in {file.parts[0] for file in importlib.metadata.files(package)} - {"__pycache__"}:
            sandbox.files.upload(importlib.metadata.distribution(package).locate_file(top), f"/workspace/{top}")
    query = "import pg8000.native as p; print(p.Connection('me', 'lan.example.net', 'postgres').run('select 6 * 7'))"
    with running(command, world.directory / "postgres.log", cwd="/") as server:
        eventually(lambda: "ready to accept" in (world.directory / "postgres.log").read_text())
        try:
            assert succeed(sandbox, ["python3", "-c", query]) == "[[42]]\n"
        finally:
            server.terminate()
            server.wait()


@pytest.fixture
def company(world, own_daemon):
    """Its firewall lets the host reach the LAN alone, and its resolver knows no name outside."""
    packages_of_the_host.require({"skopeo": "skopeo"})  # The daemon could not get it from there.
    (world.directory / "hosts").write_text(f"{WEB} a.example.com api.example.com mirror.example.com\n")
    settings = world.directory / "proxy.conf"
    settings.write_text(f"Port 3128\nListen {LAN}\nBasicAuth me made-up\nConnectPort 443\nLogLevel Connect\n")
    proxy = with_debians_libc(debian_program("tinyproxy-bin", "usr/bin/tinyproxy"))
    own_hosts = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']
    command = [*world.prefix("outside"), *own_hosts, world.directory / "hosts", *proxy, "-dc", settings]
    rules = "table ip company { chain out { type filter hook output priority 0; ip daddr 11.0.0.0/24 reject; }; }"
    world.run("host", "nft", "--file", "-", input=rules)
    world.names |= dict.fromkeys(outside_names := ["a.example.com", "api.example.com", "mirror.example.com"])
    config = f"""
[pool]
size = 0
spares = 0
{world.settings()}
proxy = "http://me:made-up@{LAN}:3128"
no_proxy = ["lan.example.net"]
[network.mirrors]
"https://pypi.org/simple" = "https://lan.example.net/files/simple"
"https://registry.npmjs.org" = "https://mirror.example.com/files/npm"
"http://deb.debian.org/debian" = "http://lan.example.net/files/debian"
"""
    try:
        with running(command, log := world.directory / "proxy.log"):
            world.await_port("host", LAN, 3128)
            own_daemon(config, world=world)
            yield log
    finally:
        world.run("host", "nft", "delete", "table", "ip", "company")
        for name in outside_names:
            del world.names[name]


def test_behind_a_companys_proxy_with_its_own_authority_and_mirrors(world, company):
    Secrets().set("KEY", VALUE, hosts=["api.example.com"])
    sandbox = Sandbox.create(secrets=["KEY"])
    assert curl(sandbox, "https://a.example.com/hello", "http://a.example.com/hello") == "hello from a.example.com" * 2
    assert "proxy-authorization" not in str(world.site.requests)
    env = with_node(sandbox)
    assert succeed(sandbox, ["node", "-e", FETCH], env=env) == "*" * len(VALUE) + "\n"
    assert succeed(sandbox, "npm install --silent --no-audit greet && node node_modules/greet", env=env) == "42\n"
    assert "CONNECT mirror.example.com:443" in company.read_text()
    assert outcomes(sandbox, "a.example.com", LAN) == ["ECONNREFUSED"] * 2
    assert "a.example.com:7: the upstream proxy answered 403" in refusals(sandbox, 2)

    with pytest.raises(BuildError, match="404"):
        Images().pull("a.example.com/absent")
    assert "/v2/" in [request["target"] for request in world.site.requests]

    sandbox = Sandbox.create(network={"allow": ["pypi.org", "deb.debian.org"]})
    assert succeed(sandbox, "pip install -q --disable-pip-version-check greet; python3 -m greet") == "42\n"
    sandbox.files.remove("/etc/apt/sources.list.d/debian.sources")
    sandbox.files.write("/etc/apt/sources.list", "deb [trusted=yes] http://deb.debian.org/debian ./\n")
    succeed(sandbox, "apt-get update && apt-get install -y greet")
    assert REACHED not in outcomes(sandbox, "lan.example.net", "mirror.example.com")
