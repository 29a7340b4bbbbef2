"""An interface of the daemon's, as the gate sees it."""

from abc import ABC, abstractmethod
from enum import Enum, auto

from starlette.responses import Response
from starlette.types import ASGIApp, Scope

from ..models.errors import HutchError
from ..operations.tokens import Caller

Headers = dict[bytes, bytes]


class Effect(Enum):
    """A `TRICKLE` is a change of a kind that comes by the hundred, such as a key that is pressed."""

    NONE = auto()
    TRICKLE = auto()
    CHANGE = auto()


class Door(ABC):
    name: str
    app: ASGIApp

    @abstractmethod
    def identify(self, scope: Scope, headers: Headers) -> Caller | None:
        """None if the request needs no caller. Raises if it may not come in."""

    @abstractmethod
    def effect(self, request: str) -> Effect:
        """Of a method and a path. Whatever is not known to change nothing is a change."""

    @abstractmethod
    def reads_as_it_comes(self, request: str) -> bool:
        """Whether the route limits its own body."""

    @abstractmethod
    def refusal(self, scope: Scope, error: HutchError) -> Response: ...
