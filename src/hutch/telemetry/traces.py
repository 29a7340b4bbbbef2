"""Spans, sent over OTLP once they have ended.

Their ids follow from names, and their times from records, so no daemon has to hold a span open or hand one over.
"""

import asyncio
import hashlib
from collections.abc import Mapping
from pathlib import Path

from .spool import Entry, Spool
lazy from .otlp import Exporter


def id_of(*names: object, size: int = 8) -> str:
    """In hexadecimal. A trace's has a `size` of 16."""
    return hashlib.blake2b(repr(names).encode(), digest_size=size).hexdigest()


class Traces(Spool):
    """Without an `endpoint` it does nothing. `sample` is the share of traces that are kept, each whole."""

    def __init__(self, path: Path, endpoint: str | None, headers: Mapping[str, str], sample: float, node: str) -> None:
        super().__init__(path)
        self._exporter = Exporter(endpoint, headers, sample, node) if endpoint else None

    def span(
        self,
        name: str,
        ids: tuple[str, str, str | None],
        period: tuple[float, float],
        attributes: Mapping[str, str | float | None],
        error: str | None = None,
    ) -> None:
        """`ids` are the trace's, its own and its parent's."""
        if self._exporter and self._exporter.samples(ids[0]):
            known = {key: value for key, value in attributes.items() if value is not None}
            self.add({"name": name, "ids": ids, "period": period, "attributes": known, "error": error})

    async def _hand_on(self, entries: list[Entry]) -> None:
        if self._exporter:
            await asyncio.to_thread(self._exporter.send, entries)
