"""The HTTP of a guest's that has to be read: to hold it to its rules, to swap secrets in, or for a mirror's sake."""

import contextlib
import ssl
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from ...wire import Wire
from ..http_relay import Answer, Filter, HttpRelay, Request, Response
from .masking import Frames, Inflated, Mask, spellings
from .outside import authority_of, name_in
from .policy import Refused
from .swapping import swap

if TYPE_CHECKING:
    from .flow import Flow

_NO_BODY = (204, 304)


class Watched(HttpRelay):
    """Plain HTTP. Each request on a connection may name another host."""

    def __init__(self, client: Wire, flow: Flow, server: Wire | None) -> None:
        super().__init__(client, server)
        self._flow = flow

    async def inward(self, request: Request) -> None:
        flow, headers = self._flow, request.headers
        if not request.target.startswith((b"/", b"*")):  # Servers then ignore the Host header.
            url = urlsplit(request.target if request.method != b"CONNECT" else b"//" + request.target)
            headers.set(b"host", url.netloc)
        try:
            self._check(name := name_in(headers.get(b"host")), request)
        except Refused as refusal:
            raise self._refusing(refusal) from None
        if headers.get(b"upgrade").lower() != b"websocket":  # Whatever followed could not be read.
            headers.drop(b"upgrade", b"http2-settings")
        if name and (location := flow.outside.mirrors.location(name, flow.port, request.target.decode())):
            raise Answer(307, f"This is mirrored at {location}", {"Location": location})
        if not self._connected:
            self._connected = await self._connect_late()
        if flow.by_request:
            if not request.target.startswith(b"/"):
                raise self._refusing(Refused("it is a request for a proxy"))
            request.target = (
                f"http://{authority_of(flow.host, flow.port).removesuffix(':80')}".encode() + request.target
            )
            headers.drop(b"proxy-authorization")
            headers.items += flow.outside.proxy_headers

    async def connect(self, undo: contextlib.AsyncExitStack) -> Wire:
        assert self._connected
        return self._connected

    async def _next_request(self) -> object:
        between_two = bool(self._method)  # A client tries again only on a connection that it has used before.
        self._flow.guest.resting += between_two
        try:
            return await super()._next_request()
        finally:
            self._flow.guest.resting -= between_two

    def _check(self, name: str | None, request: Request) -> None:
        self._flow.check_claim(name, "HTTP")

    async def _connect_late(self) -> Wire:
        try:
            return await self._flow.connect(self._undo)
        except Refused as refusal:
            raise self._refusing(refusal) from None

    def _refusing(self, refusal: Refused, status: int = 403) -> Answer:
        self._flow.guest.refuse(str(self._flow), refusal)
        return Answer(status, f"Hutch refused this request to {self._flow}: {refusal}.")


class Intercepted(Watched):
    """HTTP whose TLS ends here, with a certificate for `name`."""

    def __init__(self, client: Wire, flow: Flow, server: Wire | None, name: str) -> None:
        super().__init__(client, flow, server)
        self._name = name
        self._sent: set[bytes] = set()

    async def inward(self, request: Request) -> None:
        await super().inward(request)
        # For each request, so that a new value takes effect on connections that are already open.
        secrets = self._flow.secrets_for(self._name)
        self._sent = swap(request.headers, secrets).union(*(spellings(secret["value"]) for secret in secrets))
        if secrets:
            request.headers.drop(b"te", b"sec-websocket-extensions")
            request.headers.set(b"accept-encoding", b"identity")

    async def connect(self, undo: contextlib.AsyncExitStack) -> Wire:
        try:
            return await self._flow.outside.secure(await super().connect(undo), self._name)
        except ssl.SSLCertVerificationError as error:
            why = f"the certificate of {self._name} cannot be trusted: {error.verify_message.rstrip('.')}"
            raise self._refusing(Refused(why), 502) from None

    def outward(self, response: Response) -> Filter | None:
        if not self._sent:
            return None
        mask, headers = Mask(self._sent), response.headers
        response.reason = mask.whole(response.reason)
        headers.items = [(mask.whole(name), mask.whole(value)) for name, value in headers.items]
        if response.status == 101:
            return Frames(mask)
        encoding = headers.get(b"content-encoding").lower()
        if encoding in (b"", b"identity") or response.status in _NO_BODY:
            return mask
        if encoding not in (b"gzip", b"x-gzip", b"deflate"):
            raise self._refusing(Refused("its reply is compressed in a way that would hide a secret"), 502)
        headers.drop(b"content-encoding", b"content-length")
        return Inflated(mask)

    def _check(self, name: str | None, request: Request) -> None:
        """A server that has many names would hand the secret to the one in the Host header."""
        if name != self._name:
            raise Refused(f"it asked by TLS for {self._name} and by HTTP for {name or 'no name'}")
        if request.method.upper() in (b"CONNECT", b"TRACE", b"TRACK"):
            raise Refused(f"{request.method.decode()} is not passed on to a secret's host")
