"""Codex."""

import json
import platform
from typing import Any

from ...images.base import ARCHITECTURE
from ...models.manifest import SandboxSection
from ...models.records import SandboxInfo
from ...models.tasks import AttemptInfo
from ..failure import Failure
from ..scripts import python_script
from .adapter import INSTALLED, Cli, Launch
from .transcript import Tokens, Transcript, brief, number

_TELLING_FIELDS = ("command", "query", "tool")
_NOT_TOOLS = ("agent_message", "reasoning", "error", "todo_list")


class Codex(Cli):
    keys = ("OPENAI_API_KEY", "CODEX_API_KEY")
    api = "https://api.openai.com/v1"

    def package(self, version: str, musl: bool) -> tuple[str, str, str]:
        """It is linked statically."""
        directory = f"package/vendor/{platform.machine()}-unknown-linux-musl/"
        return "@openai/codex", f"{version}-linux-{ARCHITECTURE.replace('amd', 'x')}", directory

    def command(self, sandbox: SandboxInfo, asked: SandboxSection) -> Launch:
        # A provider of its own making is spoken to by plain HTTP, which has gaps for a checkpoint.
        provider = {"name": "OpenAI", "base_url": self.provider, "env_key": self._key_in_use(sandbox, asked)}
        settings = {
            "model_provider": "hutch",
            **{f"model_providers.hutch.{name}": value for name, value in provider.items() if value},
            "analytics.enabled": False,
            "check_for_update_on_startup": False,
        }
        words = [f"{INSTALLED}/bin/codex", "exec", "--json", "--skip-git-repo-check"]
        words += ["--dangerously-bypass-approvals-and-sandbox", "--disable=plugins", "--disable=apps"]
        words += [f"--config={name}={json.dumps(value)}" for name, value in settings.items()]
        words += [f"--model={self.agent.model}"] if self.agent.model else []
        wrapper, env = python_script("codex")
        return [*wrapper, *words, *self.agent.args], env

    def transcript(self, progress: AttemptInfo) -> Transcript:
        return _Transcript(self.agent, progress)


class _Transcript(Transcript):
    def _read(self, event: dict[str, Any]) -> str | None:
        match event["type"]:
            case "token_usage_record":  # From `inside/codex.py`.
                self._count(
                    event["payload"].get("response_id") or event["timestamp"], _tokens(event["payload"]["usage"])
                )
            case "item.started" if event["item"]["type"] not in _NOT_TOOLS:
                item = event["item"]
                paths = " ".join(change["path"] for change in item.get("changes", []))
                return self._use(
                    item["id"], item["type"], next((item[name] for name in _TELLING_FIELDS if name in item), paths)
                )
            case "item.completed":
                self._put_down(event["item"]["id"])
                return str(event["item"]["text"]) if event["item"]["type"] == "agent_message" else None
            case "error":
                if "429" in event["message"]:
                    self._rate_limited()
                return brief(event["message"], 500)
            case "turn.failed":
                if "429" in (why := brief(event["error"]["message"], 500)):
                    self._rate_limited(for_good=True)
                self._failure = [Failure("agent", f"The agent reported an error: {why}")]
            case "turn.completed":
                self._finished = True
                self._reach(_tokens(event["usage"]))
        return None


def _tokens(usage: dict[str, Any]) -> Tokens:
    cached = number(usage.get("cached_input_tokens"))
    return number(usage["input_tokens"] - cached), cached, number(usage["output_tokens"])
