"""Finds a Firecracker and its jailer, or gets a release from their makers."""

import hashlib
import re
import shutil
import tarfile
import tempfile
import urllib.request
from pathlib import Path

from ...host import programs
from ...host.cache import Cache
from ...host.checksums import checksum
from ...host.config import Setup
from ...host.progress import step
from ...models.errors import HostError
from ..interface import version_of

RELEASE = "1.19.0"
PROGRAMS = FIRECRACKER, JAILER = "firecracker", "jailer"
# A later diff of 1.12's can lack packets that the guest has not read yet, so that one has to be asked for.
_OLDEST, _OLDEST_UNASKED = (1, 12), (1, 13)
# These write a corrupt diff of a guest with over 3 GiB.
_FAULTY = ("1.14.0", "1.14.1")
_DOWNLOADED = f"firecracker-{RELEASE}"
_SECONDS = 60


def must_download(cache: Cache, setup: Setup) -> bool:
    return not ((cache.path / _DOWNLOADED).exists() or _owners(setup))


def find_firecracker(cache: Cache, setup: Setup) -> tuple[Path, str]:
    """A directory with both programs, and their version. The owner's own comes first."""
    if own := _owners(setup):

        def copy(out: Path) -> None:
            shutil.copy(own, out / FIRECRACKER)
            shutil.copy(own.with_name(JAILER), out / JAILER)

        found = cache.entry(f"firecracker-{checksum(own)[:16]}", copy)
    else:
        found = cache.entry(_DOWNLOADED, lambda out: download(setup.firecracker_releases, out))
    return found, _build_of(found / FIRECRACKER)


def _owners(setup: Setup) -> Path | None:
    """One that will not do is passed over, unless the owner has named it."""
    if not (own := setup.firecracker or programs.find(FIRECRACKER)):
        return None
    build, jailer = _build_of(own), Path(own).with_name(JAILER)
    if version_of(build) < _OLDEST or build in _FAULTY:
        fault = f"is version {build}, and Hutch needs 1.12 or later but not {' or '.join(_FAULTY)}"
    elif not jailer.exists() or _build_of(jailer) != build:
        fault = f"has no {JAILER} of the same version beside it"
    else:
        return Path(own) if setup.firecracker or version_of(build) >= _OLDEST_UNASKED else None
    if setup.firecracker:
        raise HostError(f"{own} {fault}.")
    return None


def download(releases: str, out: Path) -> None:
    edition = f"v{RELEASE}-x86_64"
    url = f"{releases.rstrip('/')}/v{RELEASE}/firecracker-{edition}.tgz"
    with step(f"downloading Firecracker {RELEASE}"), tempfile.TemporaryFile(dir=out) as archive:
        try:
            with urllib.request.urlopen(wanted := f"{url}.sha256.txt", timeout=_SECONDS) as reply:
                expected = reply.read(64).decode(errors="replace")
            with urllib.request.urlopen(wanted := url, timeout=_SECONDS) as reply:
                shutil.copyfileobj(reply, archive)
        except OSError as error:
            advice = f"Put `{FIRECRACKER}` and `{JAILER}` in /usr/local/bin, or name a mirror under [setup]."
            raise HostError(f"Cannot download {wanted}: {error}. {advice}") from error
        archive.seek(0)
        if hashlib.file_digest(archive, "sha256").hexdigest() != expected:
            raise HostError(f"{url} does not match its published checksum.")
        archive.seek(0)
        with tarfile.open(fileobj=archive) as release:
            for name in PROGRAMS:
                member = release.getmember(f"release-{edition}/{name}-{edition}")
                release.extract(member.replace(name=name, mode=0o755), out, filter="data")


def _build_of(program: str | Path) -> str:
    found = re.search(r"v(\d+\.\d+\.\d+)", programs.run(program, "--version"))
    return found[1] if found else "0"
