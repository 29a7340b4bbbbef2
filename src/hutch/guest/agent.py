"""The calls that the daemon can make, by name."""

from __future__ import annotations

import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterable

from . import activity, clock, files, memory, system
from .accounts import find_account
from .buckets import Mounts
from .connection import Connection, Connections, Disconnected, HandedOver
from .delta import delta
from .details import Details
from .kernel import Kernel
from .output import Spool
from .ports import Relay, Tunnels, dial
from .processes import MAX_RUNNING, Processes
from .reactor import Reactor
from .services import Servers, Sudo
from .spawn import Command
from .tree import Tally
from .tree.pack import measure, pack
from .trust import Trust
from .watches import Watches

TYPE_CHECKING = False  # As in `typing`, which would slow every boot.
if TYPE_CHECKING:
    from typing import Any

_KEPT_CHANGES = 1024
_CLEAN_UP_SECONDS = 1.0
_CHANGES: dict[str, Callable[..., None]] = {
    name: getattr(files, name)
    for name in ("mkdir", "rename", "copy", "remove", "symlink", "chmod", "chown", "truncate")
}
# Returned by a call that has sent its own RESULT, to save a packet.
ANSWERED = object()


class Agent:
    """A call runs `do_<name>(connection, **arguments)`, and what that returns is its RESULT."""

    def __init__(self, key: str, hub: str, private_directory: int, kernel: Kernel) -> None:
        self.key, self._hub, self._kernel = key, hub, kernel
        self.reactor, self.connections = Reactor(), Connections()
        self._booted_at = time.time_ns()
        self._spool = Spool(private_directory)
        self.processes = Processes(self.reactor, self._spool, kernel)
        self._watches = Watches(self.reactor)
        self._servers, self._sudo = Servers(self.processes), Sudo(self.reactor, self.processes)
        self._trust, self._tunnels, self._mounts = Trust(), Tunnels(self.reactor), Mounts(private_directory, kernel)
        self._limits: dict[str, int] = {}
        self._changes: dict[str, _Change] = {}

    def do_ping(self, _: Connection) -> None:
        pass

    def do_idle(self, _: Connection) -> bool:
        return self.processes.idle() and not self._mounts.pids()  # One that was killed is about to start again.

    def do_activity(self, _: Connection) -> object:
        return activity.sample(ignoring=self._mounts.pids())

    def do_claim(
        self,
        connection: Connection,
        new_key: str,
        metadata: dict[str, object],
        env: dict[str, str],
        limits: dict[str, int],
        image: dict[str, Any],
        access: dict[str, Any],
        resumed: list[int] | None,
        now: int = 0,
    ) -> None:
        """`resumed` is None unless the same sandbox goes on from a pause, with the calls on those connections."""
        system.assume_identity(metadata, self._hub)
        if limits != self._limits:
            self._kernel.limit(limits["memory"], limits["processes"])
            system.limit_shared_memory(limits["memory"])
            self._spool.memory_budget = min(limits["memory"] // 16, 32 << 20)
            self._spool.disk_budget = limits["disk"] // 4
            self.processes.limit = min(limits["processes"], MAX_RUNNING)
            self._limits = limits
        self.processes.forget_rehearsals()
        defaults = self.processes.defaults
        defaults.workdir, defaults.user, defaults.image_env = image["workdir"], image["user"], image["env"]
        defaults.env |= env
        self.do_access(connection, **access)
        self._mounts.forget_listings()
        if resumed is None:
            self._tunnels.close_all()
            for process in self.processes.all():
                process.viewers.clear()
        self.key = new_key
        self.do_thaw(connection, resumed or [], now)

    def do_access(self, _: Connection, certificates: str, relied_on: bool, placeholders: dict[str, str]) -> None:
        """Variables point to the `certificates` only if they are `relied_on`, as that slows some programs."""
        self._trust.add(certificates, (defaults := self.processes.defaults).image_env)
        defaults.trust_env, defaults.placeholders = self._trust.variables if relied_on else {}, placeholders

    def do_freeze(self, _: Connection, ports: list[int]) -> object:
        """Gets ready to be saved."""
        clock.stop()
        self.connections.suspend(ports)
        self._kernel.freeze()
        busy = not self.processes.idle()
        return {"busy": busy, "addresses": activity.bound_addresses() if busy else []}

    def do_thaw(self, _: Connection, ports: list[int], now: int = 0) -> None:
        self._kernel.thaw(now)
        self.reactor.start_clock()
        self.connections.abandon(keep=ports)

    def do_rejoin(self, connection: Connection, port: int) -> None:
        self.connections.rejoin(port, connection)
        raise Disconnected

    def do_halt(self, _: Connection) -> None:
        self._mounts.abandon()
        self.processes.kill_all()
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        for connection in self.connections.abandon([]):  # So that no upload leaves its draft among the files.
            connection.closed.wait(deadline - time.monotonic())

    def do_delta(self, connection: Connection, since: int) -> object:
        """Its result is the sandbox's own variables."""
        _send_all(connection, delta(min(since, self._booted_at), self._kernel.was_moved))
        return self.processes.defaults.env

    def do_free_memory(self, _: Connection, needed: int) -> object:
        return memory.kill_largest(self.processes, needed)

    def do_start(self, _: Connection, id: str, timeout: float | None, viewer: str | None, **command: Any) -> object:
        process = self.processes.start(id, Command(**command), timeout)
        process.viewer_joined(viewer)
        return process.describe()

    def do_exec(
        self, connection: Connection, id: str, timeout: float | None, viewer: str | None, **command: Any
    ) -> object:
        self.processes.start(id, Command(**command), timeout)
        return self.do_output(connection, id, 0, True, viewer)

    def do_output(self, connection: Connection, id: str, offset: int, follow: bool, viewer: str | None) -> object:
        process = self.processes.get(id)
        process.viewer_joined(viewer)
        for frames in process.follow(offset, follow):
            connection.send(frames)
        return ANSWERED

    def do_process(self, _: Connection, id: str, prefix: bool, wait: float) -> object:
        process = self.processes.get(id, prefix)
        process.wait(wait)
        return process.describe()

    def do_processes(self, _: Connection) -> object:
        return [process.describe() for process in self.processes.all()]

    def do_running(self, _: Connection, pid: int | None) -> object:
        """All the commands that run, or the one with that `pid`."""
        return [
            process.describe() | {"words": command.words, "cwd": command.cwd, "env": command.env}
            for process in self.processes.running()
            if (command := process.command) and pid in (None, process.child.pid)
        ]

    def do_ask(
        self, connection: Connection, name: str, server: dict[str, Any], id: str, request: object, offset: int | None
    ) -> object:
        """The server's output, from the request on or from `offset`."""
        (command := Command(**server)).label = name
        process, start = self._servers.ask(name, command, id, request, again=offset is not None)
        return self.do_output(connection, process.id, offset or start, True, None)

    def do_allow_sudo(self, _: Connection, user: str, python: list[str], script: str) -> None:
        self._sudo.allow(user, python, script)

    def do_home(self, _: Connection, user: str) -> str:
        return find_account(user).home

    def do_usage(self, _: Connection) -> object:
        return {"cpu": activity.cpu_seconds(), "busy": not self.processes.idle()}

    def do_stdin(self, connection: Connection, id: str, writer: str, offset: int, close: bool) -> object:
        data = b"".join(map(bytes, connection.body()))
        return self.processes.get(id).stdin.write(writer, offset, data, close)

    def do_signal(self, _: Connection, request: str, id: str, name: str) -> None:
        self._once(request, lambda: self.processes.get(id).signal(signal.Signals[name]))

    def do_terminate(self, _: Connection, id: str, grace: float) -> None:
        self.processes.get(id).terminate(grace)

    def do_limit_time(self, _: Connection, id: str, timeout: float) -> None:
        self.processes.get(id).set_timeout(timeout)

    def do_resize(self, _: Connection, id: str, rows: int, columns: int) -> None:
        self.processes.get(id).resize(rows, columns)

    def do_viewers(self, _: Connection) -> object:
        return [(p.id, viewer) for p in self.processes.all() if not p.finished for viewer in list(p.viewers)]

    def do_viewer_left(self, _: Connection, id: str, viewer: str, detached: bool) -> None:
        self.processes.get(id).viewer_left(viewer, detached)

    def do_stat(self, _: Connection, path: str, follow: bool, detailed: bool = False) -> object:
        return files.describe(self._absolute(path), follow, Details() if detailed else None)

    def do_list(self, _: Connection, path: str, cursor: str, detailed: bool = False) -> object:
        return files.list_directory(self._absolute(path), cursor, Details() if detailed else None)

    def do_measure(self, _: Connection, path: str) -> object:
        return measure(self._absolute(path))

    def do_read(self, connection: Connection, path: str, offset: int, version: str | None, limit: int) -> None:
        _send_all(connection, files.read(self._absolute(path), offset, version, limit))

    def do_write(self, connection: Connection, path: str, mode: int | None, user: str | None, **more: Any) -> None:
        files.write(self._absolute(path), connection.body(), mode, user, **more)

    def do_pack(self, connection: Connection, path: str) -> None:
        _send_all(connection, pack(self._absolute(path), Tally()))

    def do_unpack(self, connection: Connection, path: str, name: str, user: str | None) -> object:
        return files.unpack(self._absolute(path), name, connection.body(), user)

    def do_change(self, _: Connection, request: str, action: str, **arguments: Any) -> None:
        for name in arguments.keys() & {"path", "destination"}:
            arguments[name] = self._absolute(arguments[name])
        self._once(request, lambda: _CHANGES[action](**arguments))

    def do_watch(self, _: Connection, id: str, path: str, recursive: bool) -> None:
        self._watches.open(id, self._absolute(path), recursive)

    def do_poll_watch(self, _: Connection, id: str, cursor: int | None) -> object:
        return self._watches.poll(id, cursor)

    def do_close_watch(self, _: Connection, id: str) -> None:
        self._watches.close(id)

    def do_connect(self, connection: Connection, port: int) -> None:
        self._relay(connection, dial(port, connection.own_address))

    def do_open_tunnel(self, _: Connection, id: str, port: int, replace: bool) -> None:
        self._tunnels.open(id, port, replace)

    def do_poll_tunnel(self, _: Connection, id: str, cursor: int) -> object:
        return self._tunnels.poll(id, cursor)

    def do_accept(self, connection: Connection, id: str, number: int) -> None:
        self._relay(connection, self._tunnels.take(id, number))

    def do_close_tunnel(self, _: Connection, id: str) -> None:
        self._tunnels.close(id)

    def do_mount(self, _: Connection, **mount: Any) -> None:
        self._mounts.mount(**mount)

    def do_flush(self, _: Connection, seconds: float, id: str | None, last: bool, saving: bool) -> object:
        """Before the `last` one, commands are killed, which closes their files."""
        if last:
            self.processes.kill_commands()
        return self._mounts.flush(seconds, id, saving)

    def do_unmount(self, _: Connection, id: str, force: bool) -> bool:
        return self._mounts.unmount(id, force)

    def _relay(self, connection: Connection, peer: socket.socket) -> None:
        Relay(connection, peer, lambda: self.connections.close(connection)).start()
        raise HandedOver

    def _absolute(self, path: str) -> str:
        return os.path.join(self.processes.defaults.workdir, path)

    def _once(self, request: str, make: Callable[[], None]) -> None:
        """A retry of a request that succeeded neither repeats its change nor fails because of it."""
        with self.reactor.lock:
            change = self._changes.setdefault(request, _Change())
            if len(self._changes) > _KEPT_CHANGES:
                del self._changes[next(iter(self._changes))]
        change.make_once(make)


class _Change:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._made = False

    def make_once(self, make: Callable[[], None]) -> None:
        with self._lock:
            if not self._made:
                make()
                self._made = True


def _send_all(connection: Connection, pieces: Iterable[bytes | memoryview]) -> None:
    for piece in pieces:
        connection.send_data(piece)
