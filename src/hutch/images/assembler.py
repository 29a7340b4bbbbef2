"""Runs the programs that make images, within limits, and ends them if the disk runs low or the caller goes."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

from ..host import programs
from ..models.errors import HostError, disk_full, from_problem

Report = Callable[[str], Awaitable[None]]
_MEMORY = 4 << 30
_SECONDS = 6 * 3600
_DISK_CHECK_SECONDS = 0.1


async def quietly(text: str) -> None:
    pass


class Assembler:
    def __init__(self, base: Path, max_size: int, disk_spare: Callable[[], int]) -> None:
        self._base, self._max_size, self._disk_spare = base, max_size, disk_spare

    async def do(self, job: str, workspace: Path, report: Report = quietly, **arguments: object) -> Any:
        """One of the methods of `assembly.__main__.Job`."""
        request = {"job": job, "arguments": arguments, "base": self._base, "limit": self._max_size}
        command = ["prlimit", f"--as={_MEMORY}", sys.executable, "-P", "-X", "utf8", "-m", f"{__package__}.assembly"]
        messages: list[dict[str, Any]] = []

        async def take(line: str) -> None:
            if not line.startswith("{"):
                return
            if "progress" in (message := json.loads(line)):
                await report(message["progress"] + "\n")
            else:
                messages.append(message)

        await self.run(command, workspace, json.dumps(request, default=str), take)
        if "error" in messages[-1]:
            raise from_problem(messages[-1]["error"])
        return messages[-1]["result"]

    async def run(
        self, command: Sequence[str], workspace: Path, input: str, take_line: Report, env: Mapping[str, str] = {}
    ) -> None:
        """Raises HostError, with the last of its output, if it fails."""
        limits = ["nice", "setpriv", "--pdeathsig=KILL", "prlimit", f"--fsize={self._max_size}", "--core=0"]
        loop = asyncio.get_running_loop()
        full = False
        timer: asyncio.Handle

        def check_disk() -> None:
            nonlocal full, timer
            if full := self._disk_spare() < 0:
                deadline.reschedule(0)
            else:
                timer = loop.call_later(_DISK_CHECK_SECONDS, check_disk)

        timer = loop.call_soon(check_disk)
        try:
            async with (
                asyncio.timeout(_SECONDS) as deadline,
                aclosing(programs.follow([*limits, *command], input, workspace, env)) as lines,
            ):
                async for line in lines:
                    await take_line(line)
        except TimeoutError:
            if full:
                raise disk_full() from None
            raise HostError(f"Making the image took over {_SECONDS} s.") from None
        finally:
            timer.cancel()
