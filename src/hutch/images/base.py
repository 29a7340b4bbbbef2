"""The base image: Debian with Python, pip, git, ssh, curl, bash and a non-root user."""

import platform
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from ..guest.buckets import RCLONE
from ..guest.system import PRIVATE, TMP_PLACEHOLDER, WORKSPACE
from ..guest.trust import ROOTS
from ..host import packages, programs
from ..host.cache import Cache, content_key
from ..host.config import Setup
from ..host.progress import step
from . import interpreter

NAME = "base"
# As OCI and Debian call it.
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
# Raise this with any change to what is built, here or in `interpreter`.
RECIPE = "6"
_PACKAGES = "python3 python3-pip python3-venv python-is-python3 git openssh-client curl ca-certificates procps less vim"
USER, USER_ID = "user", 1000
# The guest's own package sources, whatever mirror the image was built from.
_SOURCES = f"""\
Types: deb
URIs: http://deb.debian.org/debian
Suites: {packages.SUITE} {packages.SUITE}-updates
Components: main
Signed-By: {packages.KEYRING}

Types: deb
URIs: http://deb.debian.org/debian-security
Suites: {packages.SUITE}-security
Components: main
Signed-By: {packages.KEYRING}
"""


@dataclass(frozen=True)
class BaseImage:
    """`rootfs` is an EROFS file. `interpreter` is a copy on the host of the Python that it has for the agent."""

    rootfs: Path
    interpreter: Path


def base_image(cache: Cache, setup: Setup) -> BaseImage:
    entry = cache.entry(f"base-{content_key(RECIPE, packages.SUITE, _PACKAGES)}", lambda out: _build(out, setup))
    return BaseImage(entry / "rootfs.erofs", entry / "interpreter")


def _build(out: Path, setup: Setup) -> None:
    packages.require(packages.TO_BUILD_IMAGES)
    root = out / "root"
    with step(f"building the base image from Debian {packages.SUITE} (about half a minute, once)"):
        # In a mount namespace of its own, so that an interrupted build leaves nothing mounted.
        programs.run(
            *("unshare", "--mount", "mmdebstrap", "--mode=root", "--variant=minbase", f"--include={_PACKAGES}"),
            *(f"--aptopt={setting}" for setting in packages.download_settings()),
            "--dpkgopt=path-exclude=/usr/share/man/*",
            *(packages.SUITE, root, packages.source_line(setup.debian_mirror)),
            packages.source_line(setup.debian_security_mirror, f"{packages.SUITE}-security"),
            timeout=3600,
            env=packages.download_environment(),
        )
        _forget_the_host(root)
        _furnish(root)
        private = root / PRIVATE.lstrip("/")
        interpreter.extract(root, private)
        shutil.copy(root / "etc/ssl/certs/ca-certificates.crt", private / ROOTS)
        shutil.copytree(private, out / "interpreter")
        rclone = packages.unpack_debian_packages(["rclone"], setup.debian_mirror, out / "rclone")
        (rclone / "usr/bin/rclone").rename(private / RCLONE)
        shutil.rmtree(out / "rclone")
        (root / TMP_PLACEHOLDER.lstrip("/")).touch()
        programs.run("mkfs.erofs", "--quiet", "-x-1", "-Enoinline_data", out / "rootfs.erofs", root, timeout=600)
        shutil.rmtree(root)


def _forget_the_host(root: Path) -> None:
    for pattern in ("etc/apt/sources.list", "etc/apt/*.d/*mmdebstrap*", "etc/apt/sources.list.d/*", "var/log/**/*.log"):
        for path in root.glob(pattern):
            path.unlink()
    for name in ("resolv.conf", "hostname", "hosts"):
        (root / "etc" / name).unlink(missing_ok=True)
        (root / "etc" / name).touch(0o644)
    (root / "etc/apt/sources.list.d/debian.sources").write_text(_SOURCES)


def _furnish(root: Path) -> None:
    programs.run("chroot", root, "useradd", "--create-home", "--shell=/bin/bash", f"--uid={USER_ID}", USER)
    # Both root and `user` work here, so git must not mind which of them owns a repository.
    (workspace := root / WORKSPACE.lstrip("/")).mkdir()
    shutil.chown(workspace, USER_ID, USER_ID)
    (root / "etc/gitconfig").write_text("[safe]\n\tdirectory = *\n")
    # A login shell would lose its PATH here, and start two programs, which under gVisor doubles its time.
    profile = re.sub(r"(?ms)^if [^\n]*id -u.*?^export PATH\n", "", (root / "etc/profile").read_text(), count=1)
    (root / "etc/profile").write_text(re.sub(r"\$\(run-parts .*\)", "/etc/profile.d/*.sh", profile))
    # The whole machine is disposable, so pip may install into it.
    for marker in root.glob("usr/lib/python3*/EXTERNALLY-MANAGED"):
        marker.unlink()
    # pip will not upgrade a package with no list of files, such as Debian's pip, but shadows one whose list is empty.
    for package in root.glob("usr/lib/python3/dist-packages/*.dist-info"):
        (package / "RECORD").touch()
