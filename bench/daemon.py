"""A daemon with default settings, in a home of its own."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hutch.host.config import Config, Pool
from hutch.sdk.client import blocking_client
from hutch.sdk.drive import drive
from hutch.sdk.endpoint import Endpoint


def hutch(*arguments: str) -> bytes:
    return subprocess.run([sys.executable, "-m", "hutch", *arguments], check=True, stdout=subprocess.PIPE).stdout


@contextlib.contextmanager
def running_daemon(home: Path, over_tcp: bool, runtime: str, owners: Config) -> Iterator[None]:
    os.environ.pop("HUTCH_URL", None)
    os.environ |= {"HUTCH_HOME": str(home), "HUTCH_PORT": "0"}
    home.mkdir(mode=0o700)
    settings = {f"setup.{name}": value for name, value in owners.setup if value}
    settings |= {"runtimes.default": runtime, "runtimes.emulation": True}  # Its first line of output says if it is.
    (home / "hutch.toml").write_text("".join(f"{key} = {json.dumps(value)}\n" for key, value in settings.items()))
    started = json.loads(hutch("status", "--json"))
    if over_tcp:
        os.environ |= {"HUTCH_URL": started["url"], "HUTCH_TOKEN": (home / "token").read_text()}
    try:
        yield
    finally:
        os.environ.pop("HUTCH_URL", None)
        hutch("rm", "--all")
        hutch("shutdown")


@contextlib.contextmanager
def another_daemon() -> Iterator[str]:
    """With the same settings, reached by its socket. Gives its home, which is HUTCH_HOME at the start of the block."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        shutil.copy(Path(before["HUTCH_HOME"], "hutch.toml"), home)
        os.environ.pop("HUTCH_URL", None)
        os.environ["HUTCH_HOME"] = home
        hutch("serve", "--detach")
        try:
            yield home
        finally:
            os.environ["HUTCH_HOME"] = home
            hutch("rm", "--all")
            hutch("shutdown")
            os.environ |= before


def status() -> dict[str, Any]:
    return drive(blocking_client(Endpoint.find()).call("GET", "/status"))


def await_spares() -> None:
    while (now := status())["runtime"].startswith("gvisor") and now["spares"] < Pool().spares:
        time.sleep(0.02)


def daemon_pid() -> int:
    return json.loads(hutch("status", "--json"))["pid"]
