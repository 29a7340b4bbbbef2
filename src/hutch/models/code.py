"""What the code interpreter reports."""

import base64
from dataclasses import dataclass, field
from typing import Any, Literal

IMAGE = "code-interpreter"
DEFAULT_CONTEXT = "default"


@dataclass
class CodeContext:
    """`cwd` is where it started."""

    name: str
    language: str
    cwd: str


@dataclass
class CodeEvent:
    """A `value` is the last expression's, and a `display` anything else that was shown. Both have `data`, by media
    type. An `error` has a `name`, a message in `text`, and a `traceback`.

    The last is the `end`. It has the `count` of the context's runs, and `restarted` if that lost its variables.
    """

    type: Literal["stdout", "stderr", "value", "display", "error", "end"]
    text: str = ""
    data: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    traceback: str = ""
    count: int | None = None
    timed_out: bool = False
    restarted: bool = False

    @property
    def plain(self) -> str:
        return self.text or str(self.data.get("text/plain", ""))

    @property
    def html(self) -> str | None:
        return self.data.get("text/html")

    @property
    def png(self) -> bytes | None:
        return base64.b64decode(self.data["image/png"]) if "image/png" in self.data else None
