"""What each of a task's sandboxes may reach. The daemon's default and the manifest's own rules meet here."""

from urllib.parse import urlsplit

from ..models.access import NetworkRules, in_full
from ..models.records import Network
from .task import Task

NONE = NetworkRules.model_validate("none")


def for_chores(task: Task, asked: NetworkRules | None = None) -> NetworkRules:
    """For git, setup and the webhook: the default, and what the agent may reach too."""
    default = task.sandboxes.lifecycle.access.default
    if asked:
        return _whole(asked.applied_to(default))
    usual, own = in_full(default), task.manifest.sandbox.network or NetworkRules()
    return NetworkRules(
        allow=usual["allow"] + own.allow, deny=usual["deny"] + own.deny, bandwidth=own.bandwidth or usual["bandwidth"]
    )


def for_agent(task: Task, provider: str | None) -> NetworkRules:
    closed = in_full(task.sandboxes.lifecycle.access.default) | {"allow": list[str]()}
    rules = _whole((task.manifest.sandbox.network or NetworkRules()).applied_to(closed))
    if not provider:
        return rules
    url = urlsplit(provider)
    host = url.netloc if url.port else f"{url.netloc}:{443 if url.scheme == 'https' else 80}"
    return NetworkRules(allow=[*rules.allow, host], deny=rules.deny, bandwidth=rules.bandwidth)


def _whole(network: Network) -> NetworkRules:
    return NetworkRules.model_validate(in_full(network))
