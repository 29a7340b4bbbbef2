"""Gets what Hutch needs from the host's package manager and from Debian's archive."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..models.errors import HostError
from . import programs
from .progress import step

SUITE = "trixie"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
# Each program or file, and the Debian package that has it.
TO_RUN = {"ip": "iproute2", "nft": "nftables", "mkfs.ext4": "e2fsprogs"}
TO_DOWNLOAD = {"apt-get": "apt", "dpkg-deb": "dpkg", KEYRING: "debian-archive-keyring"}
TO_BUILD_IMAGES = TO_DOWNLOAD | {"mmdebstrap": "mmdebstrap", "mkfs.erofs": "erofs-utils"}
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")


def missing(needs: dict[str, str]) -> list[str]:
    return [package for need, package in needs.items() if not (programs.find(need) or Path("/", need).is_file())]


def require(needs: dict[str, str]) -> None:
    if not (absent := missing(needs)):
        return
    if not os.path.exists("/etc/debian_version"):
        raise HostError(f"Install these packages (Debian's names), then try again: {' '.join(absent)}")
    with step(f"installing {', '.join(absent)} with apt"):
        # A broken third-party source fails the update without mattering to the install.
        script = 'apt-get -q update; exec apt-get -qy -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@"'
        programs.run("sh", "-c", script, "apt-get", *absent, timeout=1800, env=download_environment())


def download_environment() -> dict[str, str]:
    proxies = {name: os.environ[name] for name in _PROXY_VARIABLES if name in os.environ}
    return programs.CLEAN_ENVIRONMENT | proxies | {"DEBIAN_FRONTEND": "noninteractive"}


def download_settings() -> list[str]:
    """How the host's apt reaches archives, such as through a proxy."""
    lines = programs.run("apt-config", "dump", "--no-empty", "Acquire").splitlines()
    return ["Acquire::Retries 3", *(line for line in lines if re.match(r"Acquire::(https?::|Check-)", line))]


def source_line(mirror: str, suite: str = SUITE) -> str:
    return f"deb [signed-by={KEYRING}] {mirror} {suite} main"


def unpack_debian_packages(packages: Sequence[str], mirror: str, scratch: Path, *, whole: bool = False) -> Path:
    """Downloads through apt, for its signature check, but with sources and state that are not the host's.

    `whole` adds all that they depend on.
    """
    for directory in ("lists/partial", "cache/archives/partial", "none"):
        (scratch / directory).mkdir(parents=True)
    (scratch / "sources.list").write_text(source_line(mirror) + "\n")
    settings = {
        "Dir::Etc::SourceList": scratch / "sources.list",
        "Dir::Etc::SourceParts": scratch / "none",
        "Dir::Etc::PreferencesParts": scratch / "none",
        "Dir::State::Lists": scratch / "lists",
        "Dir::State::status": os.devnull,
        "Dir::Cache": scratch / "cache",
        "APT::Update::Error-Mode": "any",
        "Acquire::Retries": 3,
    }
    apt = ["apt-get", "-q", *(f"-o{name}={value}" for name, value in settings.items())]
    download = ["install", "-y", "--download-only", "--no-install-recommends"] if whole else ["download"]
    for action in (["update"], [*download, *packages]):
        programs.run(*apt, *action, cwd=scratch, timeout=1800, env=download_environment())
    for package in scratch.rglob("*.deb"):
        programs.run("dpkg-deb", "--extract", package, scratch / "files", timeout=600)
    return scratch / "files"
