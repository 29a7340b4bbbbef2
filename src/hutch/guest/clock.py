"""The clock of the agent's deadlines. It stands still while the sandbox is being saved or is paused."""

import time

# When it was stopped, if it is, and how long it has stood still before. One value, so that threads see both change.
_state: tuple[float | None, float] = None, 0.0


def now() -> float:
    stopped_at, lost = _state
    return (time.monotonic() if stopped_at is None else stopped_at) - lost


def stop() -> None:
    global _state
    if _state[0] is None:
        _state = time.monotonic(), _state[1]


def start() -> None:
    global _state
    _state = None, _state[1] + (0 if _state[0] is None else time.monotonic() - _state[0])
