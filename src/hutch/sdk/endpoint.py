"""Where the daemon is."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit
lazy import ssl

from ..home import Home
from ..models.errors import InvalidError


@dataclass(frozen=True)
class Endpoint:
    """Either `socket` or `url` is set."""

    socket: str | None = None
    url: str = ""
    token: str = field(default="", repr=False)
    ca_file: str = ""

    @classmethod
    def find(cls, url: str | None = None, token: str | None = None) -> Endpoint:
        """The arguments, or else HUTCH_URL and HUTCH_TOKEN, or else the home's socket."""
        if not (url := (url or os.environ.get("HUTCH_URL", "")).strip()):
            return cls(socket=str(Home.from_environment().socket))
        try:
            parts = urlsplit(url)
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid:
            raise InvalidError(f"{url!r} is not a daemon's URL; write one such as http://127.0.0.1:8122.")
        token = (token or os.environ.get("HUTCH_TOKEN", "")).strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidError("The token has characters that no token has; copy it again.")
        return cls(url=url.rstrip("/"), token=token, ca_file=os.environ.get("HUTCH_CA_FILE", "").strip())

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    @cached_property
    def tls(self) -> ssl.SSLContext:
        """It trusts `ca_file` alone, or else what the system does."""
        try:
            return ssl.create_default_context(cafile=os.path.expanduser(self.ca_file) or None)
        except OSError as error:
            raise InvalidError(f"HUTCH_CA_FILE: {self.ca_file} is not a certificate in PEM: {error}") from None

    @property
    def is_secure(self) -> bool:
        return self.url.lower().startswith("https")

    def __str__(self) -> str:
        return self.socket or self.url
