"""Turns an agent's stream of JSON lines into progress, and into something that a person can read."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from ...host.circuit import Circuit
from ...models.manifest import Agent
from ...models.tasks import AttemptInfo
from ..failure import Failure

_LONGEST_LINE = 16 << 20
_KEPT = 256
# Fresh input, cached input and output.
Tokens = tuple[int, int, int]


class Transcript(ABC):
    """The guest may send anything. `provider` and `on_turn` are unset while the log is being replayed.

    `on_turn` is given the number of a turn that has ended, its period, and its tokens in and out.
    """

    def __init__(self, agent: Agent, progress: AttemptInfo) -> None:
        self.provider: Circuit | None = None
        self.on_turn: Callable[[int, tuple[float, float], tuple[int, int]], None] | None = None
        self.spoke = False
        # When the data that is being read came. When the turn under way began, and the tokens before it.
        self._now, self._turn = 0.0, (0.0, 0, 0)
        self._agent, self._progress = agent, progress
        progress.turns, progress.input_tokens, progress.output_tokens, progress.cost = 0, 0, 0, None
        self._source, self._line = 0, bytearray()
        self._cached_tokens = 0
        self._tools: dict[str, str] = {}
        self._recent: dict[str, Tokens] = {}
        self._finished, self._failure = False, list[Failure]()

    def feed(self, source: int, data: bytes, now: float) -> bytes:
        """Returns what there is to tell."""
        self._now = now
        if source != self._source:  # It has gone back to a checkpoint.
            self._source, self._line, self._finished, self._failure = source, bytearray(), False, []
            self._tools.clear()
        *ends, rest = data.split(b"\n")
        told = []
        for end in ends:
            line, self._line = self._line + end, bytearray()
            told.append(self._take(bytes(line)))
        if len(self._line) < _LONGEST_LINE:
            self._line += rest
        return "".join(f"{text}\n" for text in told if text).encode(errors="replace")

    def end_turn(self, now: float) -> None:
        progress, (began, taken, given) = self._progress, self._turn
        if self.on_turn and began:
            self.on_turn(progress.turns, (began, now), (progress.input_tokens - taken, progress.output_tokens - given))
        self._turn = 0, 0, 0

    def excess(self) -> Failure | None:
        agent, progress = self._agent, self._progress
        if agent.max_turns and progress.turns > agent.max_turns:
            return self._out_of_turns()
        if agent.max_cost and (progress.cost or 0) > agent.max_cost:
            return self._out_of_money()
        return None

    def failure(self, exit_code: int | None) -> Failure | None:
        """What it has said of its own end."""
        if failure := self.excess() or next(iter(self._failure), None):
            return failure
        return None if self._finished or exit_code else Failure("agent", "The agent ended without a result.")

    @abstractmethod
    def _read(self, event: dict[str, Any]) -> str | None: ...

    def _take(self, line: bytes) -> str | None:
        try:
            event = json.loads(line)
        except ValueError, RecursionError:
            return line[:2000].decode(errors="replace").strip()
        self.spoke = True
        with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
            return self._read(event)
        return None

    def _out_of_turns(self) -> Failure:
        return Failure("max_turns", f"The agent reached its limit of {self._agent.max_turns} turns.")

    def _out_of_money(self) -> Failure:
        return Failure("max_cost", f"The agent reached its limit of ${self._agent.max_cost or 0:g}.")

    def _count(self, reply: object, tokens: Tokens, is_turn: bool = True) -> None:
        """A reply of the model's may be reported several times, each with more of its tokens."""
        before = self._recent.pop(key := str(reply)[:100], None)
        if is_turn and before is None:
            self.end_turn(self._now)
            self._progress.turns += 1
            self._turn = self._now, self._progress.input_tokens, self._progress.output_tokens
        fresh, cached, output = (max(new - old, 0) for new, old in zip(tokens, before or (0, 0, 0), strict=True))
        self._recent[key] = tuple(map(max, tokens, before or tokens, strict=True))  # type: ignore[assignment]
        if len(self._recent) > _KEPT:
            del self._recent[next(iter(self._recent))]
        self._add((fresh, cached, output))
        if self.provider:
            self.provider.succeeded()

    def _reach(self, totals: Tokens) -> None:
        """The agent's own totals leave out the work that a lost sandbox undid, so they lower nothing."""
        progress = self._progress
        counted = progress.input_tokens - self._cached_tokens, self._cached_tokens, progress.output_tokens
        fresh, cached, output = (max(total - own, 0) for total, own in zip(totals, counted, strict=True))
        self._add((fresh, cached, output))

    def _add(self, tokens: Tokens) -> None:
        progress = self._progress
        progress.input_tokens += tokens[0] + tokens[1]
        progress.output_tokens += tokens[2]
        self._cached_tokens += tokens[1]
        if prices := self._agent.prices:
            cached_price = prices.input if prices.cached_input is None else prices.cached_input
            fresh = progress.input_tokens - self._cached_tokens
            millionths = (
                fresh * prices.input + self._cached_tokens * cached_price + progress.output_tokens * prices.output
            )
            progress.cost = round(millionths / 1e6, 6)

    def _use(self, call: object, tool: object, detail: object) -> str:
        self._progress.tool = self._tools[brief(call, 100)] = brief(tool, 50)
        if len(self._tools) > _KEPT:
            del self._tools[next(iter(self._tools))]
        return f"> {self._progress.tool}: {brief(detail, 200)}"

    def _put_down(self, call: object) -> None:
        """Calls can overlap."""
        self._tools.pop(brief(call, 100), None)
        self._progress.tool = next(reversed(self._tools.values()), None)

    def _rate_limited(self, for_good: bool = False) -> None:
        if self.provider:
            self.provider.failed(for_good)


def brief(text: object, longest: int) -> str:
    return " ".join(str(text)[: 2 * longest].split())[:longest].encode(errors="replace").decode()


def number(value: Any) -> int:
    return min(max(int(value or 0), 0), 1 << 40)
