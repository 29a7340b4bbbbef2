"""Runs the host's programs."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..models.errors import HostError

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CLEAN_ENVIRONMENT = {"PATH": PATH, "LC_ALL": "C"}


def find(program: str) -> str | None:
    return shutil.which(program, path=PATH)


def run(
    *command: str | Path,
    timeout: float = 30,
    input: str = "",
    cwd: Path | None = None,
    env: Mapping[str, str] = CLEAN_ENVIRONMENT,
    pass_fds: Sequence[int] = (),
) -> str:
    """Returns what it printed. Raises HostError, with the last of that, if it fails."""
    name = os.path.basename(command[0])
    try:
        done = subprocess.run(
            command,
            input=input,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=timeout,
            cwd=cwd,
            env=env,
            pass_fds=pass_fds,
        )
    except subprocess.TimeoutExpired:
        raise HostError(f"{name} did not finish within {timeout:g} s.") from None
    except OSError as error:
        raise HostError(f"Cannot run {command[0]}: {error.strerror}.") from error
    if done.returncode:
        raise HostError(f"{name} failed with exit code {done.returncode}:\n{done.stdout[-2000:].strip()}")
    return done.stdout
