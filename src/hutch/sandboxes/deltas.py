"""Takes from a machine what its files differ by from its image."""

import asyncio
import os
from contextlib import aclosing
from pathlib import Path
from types import NoneType
from typing import BinaryIO

from ..guest.framing import Kind
from ..host.parts import Parts
from ..models.errors import HutchError, TooLargeError, UnavailableError, disk_full
from ..models.fields import Environment
from ..models.units import format_size
from ..runtimes.interface import time_to_move
from .capacity import Capacity
from .channel import parse
from .machine import ClaimFailed, Machine

# Room for the headers of as many files as a sandbox's memory can hold.
_HEADERS_PER_BYTE_OF_MEMORY = 2
_QUIET_SECONDS = 300


async def halt(machine: Machine, seconds: float) -> None:
    """Kills every process but the agent."""
    try:
        await machine.channel.call("halt", {}, NoneType, seconds=seconds)
    except HutchError as error:
        raise ClaimFailed(f"The sandbox's processes could not be ended: {error}") from error


async def receive_delta(machine: Machine, parts: Parts, capacity: Capacity, into: Path) -> dict[str, str]:
    """From a machine that is halted. Returns the sandbox's own variables."""
    limits = machine.allotment.limits
    limit = limits.disk + _HEADERS_PER_BYTE_OF_MEMORY * limits.memory
    since = parts[machine.manifest.recipe.rootfs].stat().st_mtime_ns
    frames = machine.channel.stream("delta", {"since": since}, {Kind.DATA}, _QUIET_SECONDS)
    try:
        async with asyncio.timeout(None) as deadline, aclosing(frames):
            started = asyncio.get_running_loop().time()
            with into.open("xb") as file:
                async for kind, payload in frames:
                    if kind == Kind.RESULT:
                        break
                    if file.tell() + len(payload) > limit:
                        hint = "A sparse file counts with its holes."
                        raise TooLargeError(f"The sandbox's files come to over {format_size(limit)}. {hint}")
                    if capacity.disk_spare() < len(payload):
                        raise disk_full()
                    await asyncio.to_thread(_write_sparsely, file, payload)
                    deadline.reschedule(started + _QUIET_SECONDS + time_to_move(file.tell()))
                file.truncate()
    except TimeoutError:
        raise UnavailableError("The sandbox's agent took too long to send its files.") from None
    env: dict[str, str] = parse(Environment, payload)
    return env


def _write_sparsely(file: BinaryIO, data: bytes) -> None:
    file.seek(len(data), os.SEEK_CUR) if data == bytes(len(data)) else file.write(data)
