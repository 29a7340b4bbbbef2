"""Runs the host's programs."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
from collections import deque
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path

from ..models.errors import HostError
from . import kernel
from .processes import HostProcess

PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
CLEAN_ENVIRONMENT = {"PATH": PATH, "LC_ALL": "C"}
_LONGEST_LINE = 32 << 20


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


async def follow(command: Sequence[str], input: str, cwd: Path, env: Mapping[str, str]) -> AsyncGenerator[str]:
    """The lines that it prints, as they come. Closing this kills it. Raises as `run` does."""
    # Or it would look root's home up, and read the settings and logins there.
    env = CLEAN_ENVIRONMENT | {"HOME": str(cwd), **env}
    with open(kernel.memfd_create("input"), "r+") as given:
        given.write(input)
        given.seek(0)
        started = subprocess.Popen(
            command, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=cwd, env=env
        )
    last: deque[str] = deque(maxlen=10)
    reader = asyncio.StreamReader(_LONGEST_LINE)
    with contextlib.closing(HostProcess(started.pid)) as process:
        try:
            connect = asyncio.get_running_loop().connect_read_pipe
            pipe, _ = await connect(lambda: asyncio.StreamReaderProtocol(reader), started.stdout)
            with contextlib.closing(pipe):
                async for line in reader:
                    last.append(line.decode(errors="replace"))
                    yield last[-1]
        except BaseException:
            process.signal(signal.SIGKILL)
            raise
        finally:
            started.returncode = await process.wait()
    if started.returncode:
        raise HostError(f"A program failed with exit code {started.returncode}:\n{''.join(last)[-2000:].strip()}")
