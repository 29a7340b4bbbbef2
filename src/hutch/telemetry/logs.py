"""The daemon's log: one line of JSON for each event, on standard error."""

import logging
import re
import sys

import structlog

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()
about = structlog.contextvars.bound_contextvars
# Nothing logs these on purpose, but a path or a library's error may have one: tokens, and passwords in URLs.
_SECRETS = re.compile(r"hutch_[\w.-]{40,}|e2b_[0-9a-f]{40,}|(?<=://)[^\s/@\"]+(?=@)")


def configure() -> None:
    stamps: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
    ]
    render = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[*stamps, render], logger_factory=lambda *_: _Lines(), cache_logger_on_first_use=True
    )
    (others := _Redacting(sys.stderr)).setFormatter(
        structlog.stdlib.ProcessorFormatter(render, foreign_pre_chain=[*stamps, structlog.stdlib.add_logger_name])
    )
    logging.basicConfig(level=logging.WARNING, handlers=[others])
    logging.captureWarnings(True)


class _Redacting(logging.StreamHandler):  # type: ignore[type-arg]
    def format(self, record: logging.LogRecord) -> str:
        return _SECRETS.sub("***", super().format(record))


class _Lines(logging.Logger):
    """Through `logging`, which survives a full disk; a plain write would fail the request that logged."""

    def __init__(self) -> None:
        super().__init__("hutch", logging.INFO)
        self.addHandler(_Redacting(sys.stderr))
