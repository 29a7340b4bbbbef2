"""The daemon's log: one line for each event, on standard error."""

import logging
import sys

import structlog

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()


def configure() -> None:
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            structlog.processors.JSONRenderer(),
        ],
        logger_factory=lambda *_: _Lines(),
        cache_logger_on_first_use=True,
    )
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(name)s %(message)s")


class _Lines(logging.Logger):
    """Through `logging`, which survives a full disk; a plain write would fail the request that logged."""

    def __init__(self) -> None:
        super().__init__("hutch", logging.INFO)
        self.addHandler(logging.StreamHandler(sys.stderr))
