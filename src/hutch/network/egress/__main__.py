"""`python -m hutch.network.egress CONTROL ASKED REFUSED LISTENER DNS`, each a descriptor."""

import asyncio
import encodings.idna  # noqa: F401
import gc
import os
import resource
import socket
import sys

import dns.asyncbackend
import dns.rdata
import uvloop

from ...guest import libc
from ...host.allocator import keep_freed_buffers
from ..authority import Authority, new_authority
from ..hub import Taps
from ..orders import LONGEST_LINE
from .control import Control
from .switchboard import Switchboard

# Nobody else's, not even that of the sandboxes' own processes, which could otherwise signal it.
USER = 2_000_008_122
_PR_SET_DUMPABLE, _PR_SET_NAME, _PR_SET_NO_NEW_PRIVS = 4, 15, 38


def _load_everything() -> None:
    """Once it has no privileges, it may not be able to read where Hutch is installed."""
    dns.rdata.load_all_types()  # type: ignore[no-untyped-call]
    dns.asyncbackend.set_default_backend("asyncio")
    Authority(new_authority()).context_for("hutch.invalid")


def _drop_privileges() -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    os.setgroups([])
    os.setresgid(USER, USER, USER)
    os.setresuid(USER, USER, USER)
    libc.call("prctl", _PR_SET_DUMPABLE, 0, 0, 0, 0)
    libc.call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.call("prctl", _PR_SET_NAME, "hutch-egress", 0, 0, 0)


async def _serve(control: int, *taps: int) -> None:
    _load_everything()
    _drop_privileges()
    keep_freed_buffers()
    gc.freeze()
    orders = Control(Switchboard(Taps(*taps)))
    server = await asyncio.start_unix_server(orders.serve, sock=socket.socket(fileno=control), limit=LONGEST_LINE)
    await server.serve_forever()


if sys.stdin.read():  # The daemon has recorded this process.
    uvloop.run(_serve(*map(int, sys.argv[1:])))
