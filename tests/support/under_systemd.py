"""Runs in an emulated host: starts systemd as PID 1 of a namespace, with the unit from deploy/."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

from hutch import Sandbox
from hutch.home import cache_directory

from . import runtime
from .daemon import HUTCH, eventually
from .memory import remember, start_keeper
from .pages import ROOT

HOME, UNITS = Path("/var/lib/hutch"), Path("/etc/systemd/system")
SETTINGS = 'pool = {size = 0, spares = 0}\nnetwork = {default = "none", resolvers = ["127.0.0.1:9"]}\n'
# The namespace has no devices or mounts of its own to wait for, and ends where a host would lose power.
BARE = "[Unit]\nDefaultDependencies=no\nConflicts=shutdown.target\nBefore=shutdown.target\n"


@contextlib.contextmanager
def booted():
    command = ["unshare", "--pid", "--fork", "--mount-proc", "/usr/lib/systemd/systemd", "--unit=bare.target"]
    with subprocess.Popen(command, env={"container": "other"}, stdout=subprocess.DEVNULL) as host:
        first = int(eventually(Path(f"/proc/{host.pid}/task/{host.pid}/children").read_text))

        def inside(*words):
            done = subprocess.run(["nsenter", "--all", f"--target={first}", *words], capture_output=True, text=True)
            return done.stdout.strip()

        eventually(lambda: inside("systemctl", "is-active", "hutch") == "active")
        yield inside
        os.kill(first, signal.SIGRTMIN + 4)  # Power off.


def main():
    assert runtime.IN_EMULATED_HOST, "It changes the host that it runs on."
    (HOME / "hutch.toml").write_text(SETTINGS)
    (UNITS / "hutch.service").write_text(
        (ROOT / "deploy/hutch.service").read_text().replace("/usr/local/bin/hutch", HUTCH)
    )
    (UNITS / "hutch.service.d").mkdir()
    service = f"[Service]\nStandardOutput=append:{HOME}/daemon.log\nEnvironment=HUTCH_CACHE={cache_directory()}\n"
    (UNITS / "hutch.service.d/bare.conf").write_text(BARE + service)
    (UNITS / "bare.target").write_text("[Unit]\nDefaultDependencies=no\nWants=hutch.service\n")
    with booted() as inside:
        start_keeper(sandbox := Sandbox.create())
        remember(sandbox, "kept")
        daemons, egress = set(), (HOME / "egress.json").read_text()
        for action in (["restart"], ["kill", "--kill-whom=main", "--signal=KILL"]):
            daemons.add(inside("systemctl", "show", "--value", "--property=MainPID", "hutch"))
            inside("systemctl", *action, "hutch")
            assert inside(HUTCH, "exec", sandbox.id, "echo", "on") == "on"
        daemons.add(last := inside("systemctl", "show", "--value", "--property=MainPID", "hutch"))
        assert (len(daemons), f'"pid": {last},' in inside(HUTCH, "status", "--json")) == (3, True)
        assert ([each.type for each in sandbox.history()], (HOME / "egress.json").read_text()) == (["created"], egress)
    with booted():
        assert remember(sandbox)[0] == ["kept"]
        assert [each.type for each in sandbox.history()] == ["created", "paused", "resumed"]


if __name__ == "__main__":
    try:
        main()
    finally:
        print((HOME / "daemon.log").read_text()[-3000:], flush=True)
