"""Finds the adapter for a manifest's agent."""

from ...models.manifest import Agent
from .adapter import Adapter
from .claude import Claude
from .codex import Codex

_KINDS: dict[str, type[Adapter]] = {"command": Adapter, "claude": Claude, "codex": Codex}


def adapter_for(agent: Agent) -> Adapter:
    return _KINDS[agent.kind](agent)
