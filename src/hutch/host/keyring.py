"""The home's key, which seals what the database must not hold in the clear, and signs previews."""

import base64
import hmac
import os
import secrets
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from ..models.errors import DamagedError
from .durable import kept

_NONCE = 12


class Keyring:
    def __init__(self, path: Path) -> None:
        self._path, self._key = path, kept(path, lambda: secrets.token_hex(32)).encode()
        self._cipher = AESGCM(self.sign("sealing"))

    def sign(self, text: str) -> bytes:
        return hmac.digest(self._key, text.encode(), "sha256")

    def seal(self, text: str, purpose: str) -> str:
        """It opens only for the same `purpose`, so that it cannot be moved to another record."""
        nonce = os.urandom(_NONCE)
        return base64.b64encode(nonce + self._cipher.encrypt(nonce, text.encode(), purpose.encode())).decode()

    def open(self, sealed: str, purpose: str) -> str:
        try:
            data = base64.b64decode(sealed)
            return self._cipher.decrypt(data[:_NONCE], data[_NONCE:], purpose.encode()).decode()
        except InvalidTag, ValueError:
            raise DamagedError(f"It was sealed with another key than the one in {self._path}.") from None
