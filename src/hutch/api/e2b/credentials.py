"""The tokens of sandboxes and volumes, and signed URLs. All follow from the home's key, so nothing is stored."""

import base64
import hashlib
import hmac
import time
from typing import Literal

from starlette.requests import Request

from ...host.keyring import Keyring
from ...models.errors import AuthError, NotFoundError
from ...sandboxes.sandbox import Sandbox
from ...sandboxes.service import Sandboxes
from ..door import Headers
from .notes import made_for_e2b

TRAFFIC = b"e2b-traffic-access-token"
Purpose = Literal["sandbox", "traffic", "volume"]


def token(keyring: Keyring, purpose: Purpose, id: str) -> str:
    return keyring.sign(f"e2b {purpose} {id}").hex()


def fits(keyring: Keyring, purpose: Purpose, id: str, shown: bytes) -> bool:
    return hmac.compare_digest(token(keyring, purpose, id).encode(), shown)


def admitted(keyring: Keyring, headers: Headers, about_contexts: bool) -> str:
    """The id of the sandbox. The SDKs send only the traffic token with calls about contexts."""
    id = headers.get(b"e2b-sandbox-id", b"").decode("latin-1")
    if fits(keyring, "sandbox", id, headers.get(b"x-access-token", b"")):
        return id
    if about_contexts and fits(keyring, "traffic", id, headers.get(TRAFFIC, b"")):
        return id
    raise AuthError("The sandbox's access token is missing or wrong.")


def project_of_volume(sandboxes: Sandboxes, id: str, headers: Headers) -> str:
    if not fits(sandboxes.keyring, "volume", id, headers.get(b"authorization", b"").partition(b" ")[2]):
        raise AuthError("The volume's token is missing or wrong.")
    if not (volume := sandboxes.volumes.with_id(id)):
        raise NotFoundError(f"There is no volume {id}.")
    return volume.project


def signer(sandboxes: Sandboxes, request: Request) -> Sandbox:
    """A signed URL does not name its sandbox."""
    query = request.query_params
    expiry, shown = query.get("signature_expiration"), query.get("signature", "").encode()
    action = "write" if request.method == "POST" else "read"
    claim = hashlib.sha256(f"{query.get('path', '')}:{action}:{query.get('username', '')}:".encode())
    for sandbox in filter(made_for_e2b, sandboxes.directory) if len(expiry or "") <= 12 else []:
        (whole := claim.copy()).update(token(sandboxes.keyring, "sandbox", sandbox.info.id).encode())
        whole.update(b"" if expiry is None else f":{expiry}".encode())
        if hmac.compare_digest(b"v1_" + base64.b64encode(whole.digest()).rstrip(b"="), shown):
            if expiry is not None and not (expiry.isdecimal() and int(expiry) >= time.time()):
                raise AuthError("signature is already expired")
            return sandbox
    raise AuthError("The signature is missing or wrong, or its sandbox has gone.")
