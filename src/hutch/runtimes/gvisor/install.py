"""Finds a `runsc` that is new enough, or gets Debian's."""

import re
import shutil
from pathlib import Path

from ...host import packages, programs
from ...host.cache import Cache
from ...host.config import Setup
from ...host.progress import step
from ...models.errors import HostError
from .machine_code import mended

# Hutch works around the faults of this one. Those that follow have some of them too, until the second.
DEBIANS_BUILD, OLDEST_OTHER_BUILD = "20240729.0", "20261116"


def find_runsc(cache: Cache, setup: Setup) -> tuple[Path, str]:
    """Its path and build. The owner's own comes first."""
    runsc, build = _find(cache, setup)
    return mended(runsc, cache) if build == DEBIANS_BUILD else runsc, build


def _find(cache: Cache, setup: Setup) -> tuple[Path, str]:
    if own := setup.runsc or programs.find("runsc"):
        if (build := _build_of(own)) >= OLDEST_OTHER_BUILD or build == DEBIANS_BUILD:
            return Path(own).resolve(), build
        if setup.runsc:
            raise HostError(f"{own} is build {build}, and Hutch needs {OLDEST_OTHER_BUILD} or later.")

    def download(out: Path) -> None:
        packages.require(packages.TO_DOWNLOAD)
        with step(f"downloading gVisor from Debian {packages.SUITE}"):
            files = packages.unpack_debian_packages(["runsc"], setup.debian_mirror, out / "scratch")
            (files / "usr/bin/runsc").rename(out / "runsc")
            shutil.rmtree(out / "scratch")

    runsc = cache.entry(f"runsc-{packages.SUITE}", download) / "runsc"
    return runsc, _build_of(runsc)


def _build_of(runsc: str | Path) -> str:
    dated = re.search(r"\d{8}(\.\d+)?", programs.run(runsc, "--version"))
    return dated[0] if dated else "0 (unknown)"
