"""Helpers that the daemon supplies: servers that are asked on their standard input, and the root side of `sudo`."""

import contextlib
import json
import os
import socket
import threading

from . import system
from .accounts import find_account
from .process import Process
from .processes import Processes
from .reactor import Reactor
from .refusal import Refusal
from .spawn import Command, environment

SUDO_SOCKET, SUDO_SCRIPT = f"{system.RUN}/sudo", f"{system.RUN}/sudo.py"
_SUDO = "/usr/local/bin/sudo"
# It is among the sandbox's files, and so may come to be in one that has no helper.
_STAND_IN = f"""#!/bin/sh
[ -e {SUDO_SCRIPT} ] || exec /usr/bin/sudo "$@"
exec {{python}} {SUDO_SCRIPT} ask "$@"
"""
_KEPT_REQUESTS = 10_000


class Servers:
    """A request is a line of JSON. Its answer is somewhere in the output that follows it."""

    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._writing = threading.Lock()
        self._by_name: dict[str, Process] = {}
        self._asked: dict[str, tuple[Process, int]] = {}

    def ask(self, name: str, command: Command, id: str, request: object, again: bool) -> tuple[Process, int]:
        """Starts the server unless it runs, and sends each `id` once. Returns it, and how far its output was then."""
        with self._writing:
            if asked := self._asked.get(id):
                return asked
            if again:
                raise Refusal("not_found", f"The sandbox no longer knows of request {id!r}.")
            if not (server := self._by_name.get(name)) or server.finished:
                server = self._by_name[name] = self._processes.start(_new_id(name), command, None)
            self._asked[id] = asked = server, server.output.end
            if len(self._asked) > _KEPT_REQUESTS:
                del self._asked[next(iter(self._asked))]
            # The sandbox's variables may have changed since the server started, as they do in a fork.
            defaults = self._processes.defaults
            env = environment(defaults, find_account(defaults.user), {}, terminal=False)
            line = json.dumps({"id": id, "env": env, "request": request}).encode() + b"\n"
            position = server.stdin.write(id, 0, line, False)
            while position["offset"] != len(line) and not position["closed"]:
                position = server.stdin.write(id, 0, line, False)
            return asked


class Sudo:
    """gVisor ignores setuid. So whoever may connect to a socket gets a helper that runs as root."""

    def __init__(self, reactor: Reactor, processes: Processes) -> None:
        self._reactor, self._processes = reactor, processes
        self._listener: socket.socket | None = None

    def allow(self, user: str, python: list[str], script: str) -> None:
        with self._reactor.lock:
            if not self._listener:
                system.write_file(SUDO_SCRIPT, script)
                self._listener = listener = socket.socket(socket.AF_UNIX)
                listener.bind(SUDO_SOCKET)
                os.chmod(SUDO_SOCKET, 0o600)
                listener.listen()
                self._reactor.watch(listener.fileno(), lambda: self._accept(listener, [*python, SUDO_SCRIPT]))
        with contextlib.suppress(Refusal):  # Root can use it all the same.
            os.chown(SUDO_SOCKET, find_account(user).uid, -1)
            self._processes.defaults.sudoer = user
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(_SUDO), exist_ok=True)
            system.write_file(_SUDO, _STAND_IN.format(python=" ".join(python)))
            os.chmod(_SUDO, 0o755)

    def _accept(self, listener: socket.socket, helper: list[str]) -> None:
        def serve() -> None:
            with peer, contextlib.suppress(Refusal, OSError):
                command = Command([*helper, "serve"], "/", {}, "root", peer, None)
                command.label = "sudo"
                self._processes.start(_new_id("sudo"), command, None)

        peer, _ = listener.accept()
        threading.Thread(target=serve, daemon=True).start()


def _new_id(name: str) -> str:
    return f"{name}-{os.urandom(6).hex()}"
