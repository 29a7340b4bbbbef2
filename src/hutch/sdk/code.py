"""Code in a sandbox's interpreter, as it runs and as a whole."""

import contextlib
import json
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass, field
from typing import TypedDict

from ..models.code import CodeEvent
from ..models.errors import HutchError
from ..models.records import from_json
from .client import PASSING, Client, Retries, new_id
from .files import Path
from .handle import Duration
from .transport import Interrupted


class CodeOptions(TypedDict, total=False):
    """A `context` is made by its first use, with that use's `language` and `cwd`. `env` is for this run alone."""

    context: str
    language: str | None
    cwd: Path | None
    env: Mapping[str, str]
    timeout: Duration | None


@dataclass
class CodeResult:
    """`displays` has all that was shown, such as plots and tables, and `value` is the last expression's among them.

    `restarted` says that the context lost its variables, and `truncated` that some output is missing here.
    """

    stdout: str = ""
    stderr: str = ""
    value: CodeEvent | None = None
    displays: list[CodeEvent] = field(default_factory=list)
    error: CodeEvent | None = None
    timed_out: bool = False
    restarted: bool = False
    truncated: bool = False

    @property
    def text(self) -> str | None:
        """The last expression's value, as Python prints it."""
        return self.value.plain if self.value else None


async def stream(visit: Client, sandbox_path: str, code: str, options: CodeOptions) -> AsyncGenerator[CodeEvent]:
    request: dict[str, object] = {"id": new_id(), "code": code, **options}
    retries, settled = Retries(visit), False
    try:
        while not settled:
            try:
                async with contextlib.aclosing(visit.events(f"{sandbox_path}/code", body=request)) as events:
                    async for event in events:
                        retries.reset()
                        if "id" in event:
                            request["offset"] = int(event["id"])
                            settled = (told := from_json(CodeEvent, json.loads(event["data"]))).type == "end"
                            yield told
                if not settled:
                    raise Interrupted("the stream ended early")
            except PASSING as error:
                await retries.wait_or_raise(error)
    except Exception:
        raise
    except BaseException:  # Interrupted, cancelled or closed: nobody is left to want the rest.
        if not settled:
            with contextlib.suppress(HutchError):
                await visit.call("DELETE", f"{sandbox_path}/code/{request['id']}", patience=0)
        raise


async def collect(events: AsyncGenerator[CodeEvent], max_output: int) -> CodeResult:
    result, room = CodeResult(), max_output
    texts: dict[str, list[str]] = {"stdout": [], "stderr": []}
    async with contextlib.aclosing(events):
        async for event in events:
            if event.type == "end":
                result.timed_out, result.restarted = event.timed_out, event.restarted
            elif event.type == "error":
                result.error = event
            elif event.type in texts:
                texts[event.type] += [event.text[:room]] * (room > 0)
                room -= len(event.text)
            else:
                result.value = event if event.type == "value" else result.value
                room -= len(json.dumps(event.data))
                result.displays += [event] * (room >= 0)
    result.stdout, result.stderr, result.truncated = "".join(texts["stdout"]), "".join(texts["stderr"]), room < 0
    return result
