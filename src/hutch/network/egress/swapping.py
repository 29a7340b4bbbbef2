"""Puts secrets in the place of their placeholders."""

import base64
import binascii

from ..http_relay import Headers
from ..orders import Secret

# Only those that no server has reason to repeat or to keep.
CREDENTIAL_HEADERS = (
    *("authorization", "x-api-key", "api-key", "apikey", "x-goog-api-key", "x-auth-token", "x-access-token"),
    *("private-token", "x-vault-token", "x-subscription-token", "ocp-apim-subscription-key", "xi-api-key"),
)


def swap(headers: Headers, secrets: list[Secret]) -> set[bytes]:
    """Returns the Basic credentials that it made, in which the secrets are not to be recognised."""
    made = set()
    for index, (name, value) in enumerate(headers.items):
        for secret in secrets:
            if name.decode().lower() not in (*CREDENTIAL_HEADERS, *secret["headers"]):
                continue
            placeholder, real = secret["placeholder"].encode(), secret["value"].encode()
            if placeholder in (login := _basic_login(value)):
                made.add(encoded := base64.b64encode(login.replace(placeholder, real)))
                value = b"Basic " + encoded
            else:
                value = value.replace(placeholder, real)
        headers.items[index] = name, value
    return made


def _basic_login(value: bytes) -> bytes:
    scheme, _, encoded = value.partition(b" ")
    try:
        return base64.b64decode(encoded) if scheme.lower() == b"basic" else b""
    except binascii.Error:
        return b""
