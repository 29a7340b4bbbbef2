"""What a kind of agent has to say for itself. As it stands, it is the kind that runs any command."""

import contextlib
from abc import ABC, abstractmethod

from ...models.errors import NotFoundError
from ...models.manifest import Agent, SandboxSection
from ...models.records import SandboxInfo
from ...models.tasks import AttemptInfo
from ...network.secrets import Secrets
from ..reading import Mistake
from .transcript import Transcript

INSTALLED = "/opt/hutch-agent"
Launch = tuple[str | list[str], dict[str, str]]


class Adapter:
    """`keys` are the variables in which its CLI looks for one, and `api` is its provider's."""

    keys: tuple[str, ...] = ()
    api: str | None = None

    def __init__(self, agent: Agent) -> None:
        self.agent, self.provider = agent, agent.base_url or self.api

    def command(self, sandbox: SandboxInfo, asked: SandboxSection) -> Launch:
        assert self.agent.command
        return self.agent.command, {}

    def transcript(self, progress: AttemptInfo) -> Transcript | None:
        return None

    def secrets(self, known: Secrets, project: str, asked: SandboxSection) -> list[str]:
        """Those that were asked for, and the provider's key if that is not among them."""
        if not self.keys or any(key in asked.secrets or key in asked.env for key in self.keys):
            return asked.secrets
        for key in self.keys:
            with contextlib.suppress(NotFoundError):
                return [*asked.secrets, known.find(project, key).info.name]
        if self.agent.base_url:  # A server of one's own may want no key.
            return asked.secrets
        store = f"hutch secret set {self.keys[0]} --host {str(self.api).split('/')[2]}"
        raise Mistake("agent.kind", f"{self.agent.kind} needs a key. Store one with `{store}`")


class Cli(Adapter, ABC):
    """A kind whose program has to be put onto the image."""

    @abstractmethod
    def package(self, version: str, musl: bool) -> tuple[str, str, str]:
        """The npm package that has its CLI, the version of that, and the directory in it to install."""

    def _key_in_use(self, sandbox: SandboxInfo, asked: SandboxSection) -> str | None:
        return next((key for key in self.keys if key in sandbox.secrets or key in asked.env), None)
