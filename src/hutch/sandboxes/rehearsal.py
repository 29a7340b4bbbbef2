"""Runs real commands in a new machine. That checks it, and spares its owner the first-time costs of doing so."""

import asyncio
import contextlib
import secrets

from ..guest.framing import Kind
from ..guest.processes import REHEARSAL
from ..models.errors import ConflictError, HutchError
from ..models.requests import StartProcess
from .channel import Arguments
from .machine import ClaimFailed, Machine
from .processes import start_arguments


async def rehearse(access: Arguments | None, machine: Machine, seconds: float) -> None:
    """Without `access` it gets no identity, and so stays frozen: a snapshot's timeouts must not run out in a pool."""
    if access is not None:
        await machine.assign(machine.port.key, {"id": "unclaimed"}, {}, machine.allotment.limits, access, seconds)
    # The image may have no such program, and a snapshot no room for one. That is no fault of the machine's.
    start = StartProcess(command=["/bin/true"], cwd="/", user="root", timeout=1.0)
    for _ in range(2):
        arguments = start_arguments(start) | {"id": REHEARSAL + secrets.token_hex(8)}
        try:
            async with asyncio.timeout(seconds):
                with contextlib.suppress(ConflictError):
                    async for _frame in machine.channel.stream("exec", arguments, set(Kind)):
                        pass
        except (HutchError, TimeoutError) as error:
            raise ClaimFailed(f"A new sandbox could not run a command: {error}") from error
