"""Claude Code."""

from typing import Any

from ...images.base import ARCHITECTURE
from ...models.manifest import SandboxSection
from ...models.records import SandboxInfo
from ...models.tasks import AttemptInfo
from ..failure import Failure
from .adapter import INSTALLED, Cli, Launch
from .transcript import Tokens, Transcript, brief, number

_TELLING_INPUTS = ("command", "file_path", "pattern", "url", "query", "description")


class Claude(Cli):
    keys = ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN")
    api = "https://api.anthropic.com"

    def package(self, version: str, musl: bool) -> tuple[str, str, str]:
        platform = f"linux-{ARCHITECTURE.replace('amd', 'x')}{'-musl' * musl}"
        return f"@anthropic-ai/claude-code-{platform}", version, "package/"

    def command(self, sandbox: SandboxInfo, asked: SandboxSection) -> Launch:
        agent = self.agent
        words = [
            f"{INSTALLED}/claude",
            "-p",
            "--output-format=stream-json",
            "--verbose",
            "--dangerously-skip-permissions",
        ]
        options = {"model": agent.model, "max-turns": agent.max_turns, "max-budget-usd": agent.max_cost}
        words += [f"--{name}={value}" for name, value in options.items() if value]
        if agent.prices:  # Only these have a reply's output tokens before the end.
            words.append("--include-partial-messages")
        env = {"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1"}
        env |= {"ANTHROPIC_BASE_URL": agent.base_url} if agent.base_url else {}
        env |= {} if self._key_in_use(sandbox, asked) else {self.keys[0]: "none"}
        return ["/bin/sh", "-c", 'exec "$@" <"$HUTCH_PROMPT_FILE"', "sh", *words, *agent.args], env

    def transcript(self, progress: AttemptInfo) -> Transcript:
        return _Transcript(self.agent, progress)


class _Transcript(Transcript):
    _streaming: object = None

    def _read(self, event: dict[str, Any]) -> str | None:
        own = not event.get("parent_tool_use_id")  # A subagent's replies cost money, but are not turns.
        match event["type"], event.get("subtype"):
            case "assistant", _:
                if (message := event["message"]).get("model") != "<synthetic>":
                    self._count(message["id"], _tokens(message["usage"]), own)
                return "\n".join(filter(None, map(self._tell, message["content"])))
            case "user", _:
                for block in event["message"]["content"]:
                    self._put_down(block.get("tool_use_id"))
            case "stream_event", _ if event["event"]["type"] == "message_start":
                self._streaming = event["event"]["message"]["id"]
                self._count(self._streaming, _tokens(event["event"]["message"]["usage"]), own)
            case "stream_event", _ if event["event"]["type"] == "message_delta":
                self._count(self._streaming, _tokens(event["event"]["usage"]), False)
            case "system", "api_retry":
                if event.get("error_status") == 429:
                    self._rate_limited()
                return f"The provider's answer was {event.get('error_status') or 'missing'}; the agent tries again."
            case "result", _:
                self._conclude(event)
        return None

    def _tell(self, block: dict[str, Any]) -> str | None:
        if block["type"] == "tool_use":
            given = block["input"]
            return self._use(
                block["id"], block["name"], next((given[name] for name in _TELLING_INPUTS if name in given), "")
            )
        return str(block["text"]) if block["type"] == "text" else None

    def _conclude(self, result: dict[str, Any]) -> None:
        self._finished, self._failure = True, []
        if result["subtype"] == "error_max_turns":
            self._failure = [self._out_of_turns()]
        elif result["subtype"] == "error_max_budget_usd":
            self._failure = [self._out_of_money()]
        elif result.get("is_error") or result["subtype"] != "success":
            why = result.get("result") or "; ".join(result.get("errors") or []) or result["subtype"]
            self._failure = [Failure("agent", f"The agent reported an error: {brief(why, 500)}")]
        models = (result.get("modelUsage") or {}).values()
        fresh, written, cached, output = (
            sum(number(usage.get(f"{name}Tokens")) for usage in models)
            for name in ("input", "cacheCreationInput", "cacheReadInput", "output")
        )
        self._reach((fresh + written, cached, output))
        if not self._agent.prices:
            self._progress.cost = number(result["total_cost_usd"] * 1e6) / 1e6


def _tokens(usage: dict[str, Any]) -> Tokens:
    fresh = number(usage.get("input_tokens")) + number(usage.get("cache_creation_input_tokens"))
    return fresh, number(usage.get("cache_read_input_tokens")), number(usage.get("output_tokens"))
