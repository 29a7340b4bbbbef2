"""The agent's entry point: accepts the daemon's connections and serves each on a thread of its own."""

import contextlib
import errno
import json
import os
import socket
import sys
import threading
from _operator import _compare_digest  # hmac's own, without the cost of loading OpenSSL
from collections.abc import Callable

from . import system
from .agent import ANSWERED, Agent
from .confinement import confined
from .connection import Connection, Disconnected, HandedOver
from .framing import AGENT_PORT, READY, Kind, json_frame
from .gvisor import Gvisor
from .refusal import Refusal
from .tree import TreeError


def main() -> None:
    # On every address, since a restored machine has a new one.
    listener = socket.create_server(("", AGENT_PORT), backlog=1024)
    daemon_address = os.environ["HUTCH_PEER"]
    agent = _make_agent(os.environ["HUTCH_KEY"], daemon_address)
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(null)
    os.set_blocking(2, False)  # The console is a pipe that nobody reads until the sandbox ends.
    threading.stack_size(1 << 20)
    _in_thread(agent.reactor.run)
    _in_thread(agent.processes.reap)
    print(READY, file=sys.stderr)
    while True:
        with contextlib.suppress(OSError):
            peer, (address, port) = listener.accept()
            if address != daemon_address:
                peer.close()
                continue
            agent.connections.add(port, connection := Connection(peer))
            try:
                _in_thread(_serve, agent, connection)
            except RuntimeError:  # No room for a thread; the daemon tries again.
                agent.connections.close(connection)


def _make_agent(key: str, hub: str) -> Agent:
    if not (booted_at := os.environ.get("HUTCH_OWN_KERNEL")):
        return Agent(key, hub, system.boot(), Gvisor())
    from .linux.agent import MicroVmAgent  # Not at the top: it would slow gVisor's boots.
    from .linux.kernel import Linux

    Linux.mount_the_usual()
    return MicroVmAgent(key, hub, system.boot(), Linux(int(booted_at)))


def _in_thread(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


def _serve(agent: Agent, connection: Connection) -> None:
    ours = True
    try:
        while True:
            kind, payload = connection.receive()
            if kind != Kind.REQUEST:  # The rest of the body of a call that has failed.
                continue
            request = json.loads(payload)
            # Once only: the key changes at a resume, and a request may have been on its way since the pause.
            if not (connection.authentic or _compare_digest(request["key"], agent.key)):
                return
            connection.authentic = True
            _answer(agent, connection, request["call"], request["arguments"])
    except Disconnected:
        pass
    except HandedOver:
        ours = False
    finally:
        if ours:
            agent.connections.close(connection)


def _answer(agent: Agent, connection: Connection, call: str, arguments: dict[str, object]) -> None:
    try:
        mount = arguments.pop("within", None)
        with confined(str(mount)) if mount else contextlib.nullcontext():
            result = getattr(agent, f"do_{call}")(connection, **arguments)
    except (Disconnected, HandedOver):
        raise
    except Exception as error:
        connection.send(json_frame(Kind.ERROR, _explain(error)))
    else:
        if result is not ANSWERED:
            connection.send(json_frame(Kind.RESULT, result))


def _explain(error: Exception) -> dict[str, object]:
    if isinstance(error, Refusal):
        return {"code": error.code, "message": str(error)}
    if isinstance(error, TreeError):
        return {"code": "invalid", "message": str(error)}
    if isinstance(error, OSError):
        path = error.filename2 if error.errno == errno.EEXIST and error.filename2 else error.filename
        return {
            "code": "file",
            "message": error.strerror or str(error),
            "errno": errno.errorcode.get(error.errno or 0, "EINVAL"),
            "path": os.fsdecode(path) if isinstance(path, str | bytes) else None,
        }
    with contextlib.suppress(OSError):
        sys.excepthook(type(error), error, error.__traceback__)
    return {"code": "internal", "message": f"The sandbox's agent failed: {error!r}"[:1000]}
