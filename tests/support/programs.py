"""Real programs that tests run beside the daemon. Each is unpacked into the cache, as installing starts services."""

import contextlib
import json
import shutil
import subprocess
import urllib.request

from hutch.home import cache_directory
from hutch.host import packages
from hutch.host.cache import Cache, content_key
from hutch.host.config import Setup, Tasks
from hutch.images.base import base_image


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
