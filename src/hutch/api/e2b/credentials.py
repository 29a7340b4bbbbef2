"""The tokens of sandboxes and volumes, and signed URLs. Each acts for the caller that it was given to."""

import base64
import hashlib
import hmac
import time
from collections.abc import Iterator

from starlette.requests import Request

from ...host.keyring import Keyring
from ...models.errors import AuthError, NotFoundError
from ...operations.tokens import Caller
from ...sandboxes.sandbox import Sandbox
from ..context import Node
from ..door import Headers
from .errors import gone

TRAFFIC = b"e2b-traffic-access-token"
# The annotation with the ids of the tokens that have been given a sandbox's.
_HOLDERS = "e2b_holders"


def traffic_token(keyring: Keyring, id: str, holder: str) -> str:
    """It is made to be handed on, and opens its sandbox's ports for as long as that lasts."""
    return f"{holder}.{keyring.sign(f'e2b traffic {id} {holder}').hex()}"


def traffic_holder(keyring: Keyring, id: str, shown: bytes) -> str | None:
    holder = shown.partition(b".")[0].decode("latin-1")
    return holder if hmac.compare_digest(traffic_token(keyring, id, holder).encode(), shown) else None


def held_by(caller: Caller) -> dict[str, object]:
    """The annotation of a sandbox that it makes."""
    return {_HOLDERS: [caller.id]}


class Credentials:
    def __init__(self, node: Node) -> None:
        self._sandboxes, self._tokens = node.sandboxes, node.operations.tokens

    async def for_sandbox(self, sandbox: Sandbox, caller: Caller) -> str:
        if caller.id not in sandbox.record.annotations.get(_HOLDERS, []):
            await self._sandboxes.changes.annotate(
                sandbox, _HOLDERS, lambda: [*(each.id for each in self._holders(sandbox)), caller.id]
            )
        return self._tokens.derive(caller, f"e2b sandbox {sandbox.info.id}")

    def for_volume(self, id: str, caller: Caller) -> str:
        return self._tokens.derive(caller, f"e2b volume {id}")

    def live(self, caller: Caller) -> Caller:
        if not self._tokens.is_live(caller):
            raise AuthError("The token that asked for this has expired or been revoked.")
        return caller

    def visitor(self, headers: Headers, about_contexts: bool) -> tuple[Sandbox, Caller]:
        """The SDKs send only the traffic token with calls about contexts."""
        sandbox = self._sandboxes.directory.get(id := headers.get(b"e2b-sandbox-id", b"").decode("latin-1"))
        caller = self._tokens.holder(f"e2b sandbox {id}", headers.get(b"x-access-token", b""))
        if not caller and about_contexts:
            caller = self._tokens.with_id(traffic_holder(self._sandboxes.keyring, id, headers.get(TRAFFIC, b"")) or "")
        if not caller:
            raise AuthError("The sandbox's access token is missing or wrong, or the API key that got it has ended.")
        if not sandbox:
            raise gone()
        return sandbox, caller

    def holder_of_volume(self, id: str, headers: Headers) -> Caller:
        if not (
            caller := self._tokens.holder(f"e2b volume {id}", headers.get(b"authorization", b"").partition(b" ")[2])
        ):
            raise AuthError("The volume's token is missing or wrong, or the API key that got it has ended.")
        if not self._sandboxes.volumes.with_id(id):
            raise NotFoundError(f"There is no volume {id}.")
        return caller

    def signer(self, request: Request) -> tuple[Sandbox, Caller]:
        """A signed URL names neither."""
        query = request.query_params
        expiry, shown = query.get("signature_expiration"), query.get("signature", "").encode()
        action = "write" if request.method == "POST" else "read"
        claim = hashlib.sha256(f"{query.get('path', '')}:{action}:{query.get('username', '')}:".encode())
        for sandbox in self._sandboxes.directory if len(expiry or "") <= 12 else []:
            for caller in self._holders(sandbox):
                (whole := claim.copy()).update(self._tokens.derive(caller, f"e2b sandbox {sandbox.info.id}").encode())
                whole.update(b"" if expiry is None else f":{expiry}".encode())
                if hmac.compare_digest(b"v1_" + base64.b64encode(whole.digest()).rstrip(b"="), shown):
                    if expiry is not None and not (expiry.isdecimal() and int(expiry) >= time.time()):
                        raise AuthError("signature is already expired")
                    return sandbox, caller
        raise AuthError("The signature is missing or wrong, or its sandbox has gone.")

    def _holders(self, sandbox: Sandbox) -> Iterator[Caller]:
        return filter(None, map(self._tokens.with_id, sandbox.record.annotations.get(_HOLDERS, [])))
