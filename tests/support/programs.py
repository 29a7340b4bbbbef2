"""Real programs that tests run beside the daemon. Each is unpacked into the cache, as installing starts services."""

import contextlib
import json
import platform
import shutil
import subprocess
import sys
import urllib.request
from pathlib import Path

from hutch.home import cache_directory
from hutch.host import packages
from hutch.host.cache import Cache, content_key
from hutch.host.config import Setup, Tasks
from hutch.images.base import base_image

_TOOLS = Path(__file__).parents[2] / ".uv/bin"


def debian_program(package, path):
    def download(out):
        packages.require(packages.TO_DOWNLOAD)
        (packages.unpack_debian_packages([package], Setup().debian_mirror, out / "scratch") / path).rename(
            out / "program"
        )
        shutil.rmtree(out / "scratch")

    return Cache(cache_directory()).entry(f"tests-{package}", download) / "program"


def with_debians_libc(program):
    """The host's may be older than the program."""
    interpreter = base_image(Cache(cache_directory()), Setup()).interpreter
    return [interpreter / "loader", "--library-path", interpreter / "lib", program]


def from_conda_forge(package):
    """The directory that it is installed in."""
    prefix = cache_directory() / f"tests-conda-{content_key(package)}"
    if not (prefix / "complete").exists():
        assert shutil.which("micromamba"), f"These tests get {package} from conda-forge. Install micromamba."
        shutil.rmtree(prefix, ignore_errors=True)
        channel = ["--override-channels", "--channel", "conda-forge"]
        subprocess.run(["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, *channel, package], check=True)
        (prefix / "complete").touch()
    return prefix


@contextlib.contextmanager
def running(command, log, **options):
    with log.open("a") as output, subprocess.Popen(command, stdout=output, stderr=output, env={}, **options) as server:
        try:
            yield server
        finally:
            server.kill()


def from_npm(package, version):
    """A directory with the package's `tarball`, and its `version.json` as the registry gave it."""

    def download(out):
        urllib.request.urlretrieve(f"{Tasks().npm_registry}/{package}/{version}", out / "version.json")
        urllib.request.urlretrieve(json.loads((out / "version.json").read_text())["dist"]["tarball"], out / "tarball")

    return Cache(cache_directory()).entry(f"tests-npm-{content_key(package, version)}", download)


def from_pypi(*requirements):
    """A directory to put before this environment's own packages."""

    def install(out):
        uv = [_TOOLS / "uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", sys.executable]
        subprocess.run([*uv, "--target", out, *requirements], check=True)

    return Cache(cache_directory()).entry(f"tests-pypi-{content_key(sys.version, *requirements)}", install)


def index_for_guests(*requirements):
    """A package index, as directories, of their wheels and all that those need."""

    def download(out):
        version = next(base_image(Cache(cache_directory()), Setup()).interpreter.glob("lib/python3.*")).name[6:]
        systems = [f"--platform=manylinux_2_{glibc}_{platform.machine()}" for glibc in range(17, 42)]
        pip = [_TOOLS / "pip", "download", "--quiet", "--disable-pip-version-check", "--only-binary=:all:", *systems]
        subprocess.run([*pip, f"--python-version={version}", "--dest", out, *requirements], check=True)
        for wheel in list(out.glob("*.whl")):
            (project := out / wheel.name.partition("-")[0].lower().replace("_", "-")).mkdir()
            wheel.rename(project / wheel.name)

    return Cache(cache_directory()).entry(f"tests-wheels-{content_key(*requirements)}", download)


def node_modules(*packages):
    """A directory from which a program can import them."""

    def install(out):
        assert shutil.which("npm"), "These tests run JavaScript. Install Node.js 26."
        subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", out, *packages], check=True)

    return Cache(cache_directory()).entry(f"tests-node-{content_key(*packages)}", install)
