"""Prints the doctor's findings."""

import structlog
from rich.console import Console
from rich.text import Text

from ..home import Home
from ..host.cache import Cache
from ..models.records import to_json
from ..operations.doctor import Doctor

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red"}


async def checkup(home: Home, cache: Cache, as_json: bool) -> int:
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    await (doctor := Doctor(home, cache)).examine()
    if as_json:
        print(to_json(doctor.findings).decode())
    console = Console(highlight=False, soft_wrap=True, quiet=as_json)
    for finding in doctor.findings:
        outcome = f"{finding.outcome:<8}", _COLOURS[finding.outcome]
        console.print(Text.assemble(outcome, f"{finding.check:<10}{finding.detail}".rstrip()))
        if finding.fix:
            console.print(Text(f"{'':<18}{finding.fix}"))
    return 0 if doctor.healthy else 1
