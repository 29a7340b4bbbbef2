"""An interface of the daemon's, as the gate sees it."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from ..models.errors import HutchError

Headers = dict[bytes, bytes]
# Gives the project of a token, if it is one.
Tokens = Callable[[bytes], str | None]


class Door(ABC):
    app: ASGIApp

    @abstractmethod
    def identify(self, scope: Scope, headers: Headers) -> str | None:
        """The request's project, or None if it needs none. Raises if it may not come in."""

    @abstractmethod
    def reads_as_it_comes(self, scope: Scope) -> bool:
        """Whether the route limits its own body."""

    @abstractmethod
    def refusal(self, scope: Scope, error: HutchError) -> Response: ...
