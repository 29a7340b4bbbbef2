"""Previews' URLs. The first label of the host says all there is to know, and is signed, so nothing is stored."""

import base64
import hmac
import math
import re
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from ..host.keyring import Keyring
from ..models.access import CreatePreview
from ..models.records import Preview
from .directory import Directory
from .sandbox import Sandbox

_LABEL = re.compile(r"((\d{1,5})-([0-9a-f]{16})-([0-9a-f]{8,9}))-([a-z2-7]{26})", re.ASCII)


@dataclass(frozen=True)
class Ticket:
    """`sandbox` is None once that has been destroyed."""

    sandbox: Sandbox | None
    port: int
    expires_at: float


class Previews:
    def __init__(self, keyring: Keyring, directory: Directory) -> None:
        self._keyring, self._directory = keyring, directory

    def create(self, sandbox: Sandbox, request: CreatePreview, template: str) -> Preview:
        """The label takes the place of the star in `template`."""
        if sandbox.info.state not in ("running", "paused"):
            raise sandbox.not_running()
        expiry = math.ceil(time.time() + request.ttl)
        claim = f"{request.port}-{sandbox.info.id}-{expiry:x}"
        url = template.replace("*", f"{claim}-{self._signature(claim)}")
        return Preview(f"{url}/", datetime.fromtimestamp(expiry, UTC))

    def check(self, label: str) -> Ticket | None:
        """None unless this home signed it. It may have expired."""
        if not (parts := _LABEL.fullmatch(label)) or not hmac.compare_digest(parts[5], self._signature(parts[1])):
            return None
        return Ticket(self._directory.get(parts[3]), int(parts[2]), int(parts[4], 16))

    def _signature(self, claim: str) -> str:
        return base64.b32encode(self._keyring.sign(f"preview {claim}")).decode().lower()[:26]
