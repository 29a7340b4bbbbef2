"""A task's manifest, from a file or from flags alone."""

import argparse
import sys
from pathlib import Path
from typing import Any

from ..models.errors import InvalidError
from ..sdk.manifests import Source
from .arguments import RUNTIMES, Parser, environment_of
from .reach import add_rule_options, network_of


def read_task(parser: Parser, words: list[str]) -> tuple[Source, argparse.Namespace]:
    """Also gives the options that the caller has added."""
    add = parser.add_argument
    parser.epilog = "Give a FILE, or else flags. After --, a command takes the place of --agent."
    add("file", nargs="?", metavar="FILE", help="a manifest in YAML or JSON; - reads standard input")
    add("--id", help="the same id with the same flags is the same task")
    add("--name")
    add("--label", action="append", default=[], metavar="KEY=VALUE")
    add("--repo", metavar="URL_OR_PATH", help="a local one is uploaded, with what is not committed")
    add("--branch")
    add("--commit")
    add("--from-task", metavar="ID", help="start from that task's result")
    add("--repo-secret", metavar="NAME", help="the secret that has the git host's token")
    add("--push-branch", metavar="BRANCH", help="push the result there")
    add("--image", help="default: base")
    add("--runtime", choices=RUNTIMES)
    add("--cpus", metavar="N")
    add("-m", "--memory", metavar="SIZE")
    add("--disk", metavar="SIZE")
    parser.add_environment()
    add("--secret", action="append", metavar="NAME", help="let the sandbox use a secret")
    add("--network", choices=["public", "none"], help="the agent's; default: none but its provider")
    add_rule_options(parser)
    add("--setup", metavar="COMMAND", help="runs first, as root, with the daemon's default network")
    add("--agent", choices=["claude", "codex"])
    add("-p", "--prompt", metavar="TEXT")
    add("--prompt-file", metavar="FILE")
    add("--model")
    add("--max-cost", metavar="DOLLARS")
    add("--max-turns", metavar="N")
    add("--base-url", metavar="URL", help="in place of the provider's API")
    add("--checkpoint-every", metavar="DURATION", help="default: 5m")
    add("--verify-file", action="append", metavar="PATH", help="put in place only for --verify")
    add("--select", choices=["first", "all"], help="all runs every attempt to its end")
    add("--verify", metavar="COMMAND", help="has to pass for the task to complete")
    add("--attempts", metavar="N", help="keep the first of N that passes")
    add("--depends-on", action="append", metavar="ID")
    add("--timeout", metavar="DURATION", help="default: 24h")
    add("--artifact", action="append", metavar="PATTERN", help="collect the files that match")
    add("--preserve", action="store_true", help="keep its sandbox if it fails")
    add("--webhook", metavar="URL")
    split = words.index("--") if "--" in words else len(words)
    options = parser.parse_args(words[:split])
    manifest = _given(_from_flags(options, words[split + 1 :]))
    if options.file and manifest:
        parser.error("give a file or flags, not both")
    if not options.file and not manifest.get("agent", {}).get("kind"):
        parser.error("give a manifest's file, or --agent, or a command after --")
    return ("/dev/stdin" if options.file == "-" else options.file) or manifest, options


def labels_of(options: argparse.Namespace) -> dict[str, str]:
    if malformed := [label for label in options.label if "=" not in label]:
        raise InvalidError(f"--label takes KEY=VALUE, not {malformed[0]!r}.")
    return dict(label.split("=", 1) for label in options.label)


def _from_flags(options: argparse.Namespace, command: list[str]) -> dict[str, Any]:
    def same(*names: str) -> dict[str, Any]:
        return {name: getattr(options, name) for name in names}

    kind = options.agent or ("command" if command else None)
    return {
        "metadata": same("id", "name") | {"labels": labels_of(options)},
        "repository": same("branch", "commit", "from_task", "push_branch")
        | {"url": options.repo, "secret": options.repo_secret},
        "sandbox": same("image", "runtime", "cpus", "memory", "disk")
        | {"env": environment_of(options), "secrets": options.secret, "network": network_of(options)},
        "agent": same("model", "max_cost", "max_turns", "base_url")
        | {"kind": kind, "prompt": _prompt(options), "command": command},
        "lifecycle": same("timeout", "webhook", "checkpoint_every")
        | {"artifact_patterns": options.artifact, "failure_action": "preserve" if options.preserve else None},
        "verify": {"command": options.verify, "files": options.verify_file},
        **same("setup", "attempts", "select", "depends_on"),
    }


def _prompt(options: argparse.Namespace) -> str | None:
    if options.prompt_file is None:
        return options.prompt  # type: ignore[no-any-return]
    if options.prompt is not None:
        raise InvalidError("Give --prompt or --prompt-file, not both.")
    try:
        data = sys.stdin.buffer.read() if options.prompt_file == "-" else Path(options.prompt_file).read_bytes()
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidError(f"{options.prompt_file} is not in UTF-8; save it again in that encoding.") from None


def _given(fields: dict[str, Any], sections: bool = True) -> dict[str, Any]:
    if sections:
        fields = {name: _given(each, False) if isinstance(each, dict) else each for name, each in fields.items()}
    return {name: value for name, value in fields.items() if value not in (None, [], {})}
