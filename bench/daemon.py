"""A daemon with default settings, in a home of its own."""

import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hutch.host.config import Pool
from hutch.sdk.client import blocking_client
from hutch.sdk.drive import drive
from hutch.sdk.endpoint import Endpoint


def hutch(*arguments: str) -> bytes:
    return subprocess.run([sys.executable, "-m", "hutch", *arguments], check=True, stdout=subprocess.PIPE).stdout


@contextlib.contextmanager
def running_daemon(home: Path, over_tcp: bool, runtime: str) -> Iterator[None]:
    os.environ.pop("HUTCH_URL", None)
    os.environ |= {"HUTCH_HOME": str(home), "HUTCH_PORT": "0"}
    home.mkdir(mode=0o700)
    (home / "hutch.toml").write_text(f'runtimes.default = "{runtime}"\n')
    started = json.loads(hutch("status", "--json"))
    if over_tcp:
        os.environ |= {"HUTCH_URL": started["url"], "HUTCH_TOKEN": (home / "token").read_text()}
    try:
        yield
    finally:
        os.environ.pop("HUTCH_URL", None)
        hutch("rm", "--all")
        hutch("shutdown")


def status() -> dict[str, Any]:
    return drive(blocking_client(Endpoint.find()).call("GET", "/status"))


def await_spares() -> None:
    while (now := status())["runtime"].startswith("gvisor") and now["spares"] < Pool().spares:
        time.sleep(0.02)


def daemon_pid() -> int:
    return json.loads(hutch("status", "--json"))["pid"]
