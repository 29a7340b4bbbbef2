"""Where E2B's SDKs find the daemon, and the key that they show it."""

import contextlib

API_PATH, SANDBOX_PATH = "/e2b", "/e2b/sandbox"
_KEY = "e2b_"


def key_for(token: str) -> str:
    """The token itself, in the only form that older SDKs accept."""
    return _KEY + token.encode().hex()


def token_in(key: str) -> bytes:
    with contextlib.suppress(ValueError):
        return bytes.fromhex(key.strip().removeprefix(_KEY))
    return b""
