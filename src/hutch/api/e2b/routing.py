"""Declaring routes, and reading what they are sent."""

from collections.abc import Awaitable, Callable
from typing import ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from starlette.requests import Request
from starlette.responses import Response

from ...models.errors import InvalidError
from ...models.fields import explain
from .errors import Unsupported

Handler = Callable[[Request], Awaitable[Response]]


class Routes(list[tuple[str, str, Handler]]):
    def on(self, method: str, *paths: str) -> Callable[[Handler], Handler]:
        def add(handler: Handler) -> Handler:
            self.extend((method, path, handler) for path in paths)
            return handler

        return add


class Message(BaseModel):
    """A field that it does not know is refused, unless that is empty or has the value in `harmless`."""

    model_config = ConfigDict(alias_generator=to_camel, extra="allow", allow_inf_nan=False)
    harmless: ClassVar[dict[str, object]] = {}

    @model_validator(mode="after")
    def _refuse_the_rest(self) -> Message:
        for name, value in (self.model_extra or {}).items():
            if value not in (None, [], {}, "", self.harmless.get(name)):
                raise Unsupported(f"the option {name!r:.50}" + f" as {value}" * isinstance(value, bool))
        return self


def checked[M: BaseModel](kind: type[M], given: bytes | dict[str, object]) -> M:
    try:
        return kind.model_validate(given) if isinstance(given, dict) else kind.model_validate_json(given or b"{}")
    except ValidationError as error:
        raise InvalidError(explain(error.errors())) from None


def native[M: BaseModel](kind: type[M], **fields: object) -> M:
    """One of Hutch's own requests, with its usual checks."""
    return checked(kind, fields)


async def body_of[M: BaseModel](request: Request, kind: type[M]) -> M:
    return checked(kind, await request.body())


def query_of[M: BaseModel](request: Request, kind: type[M]) -> M:
    return checked(kind, {name: ",".join(request.query_params.getlist(name)) for name in request.query_params})
