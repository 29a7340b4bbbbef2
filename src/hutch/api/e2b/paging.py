"""Lists in pages, by the time at which each item was made."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field
from starlette.responses import Response

from ..replies import Json
from .routing import Message


class Paged(Message):
    limit: Annotated[int, Field(ge=1, le=1000)] = 100
    next_token: str | None = None
    order: Literal["asc", "desc"] = "desc"

    def page(self, items: Iterable[tuple[datetime, str, object]]) -> Response:
        """Each item has its time, its id, and what to show of it."""
        falling, after = self.order == "desc", self.next_token
        placed = {f"{made.timestamp():020.6f}-{id}": shown for made, id, shown in items}
        due = sorted((p for p in placed if not after or (p < after if falling else p > after)), reverse=falling)
        headers = {"X-Next-Token": due[self.limit - 1]} if len(due) > self.limit else {}
        return Json([placed[place] for place in due[: self.limit]], headers=headers)
