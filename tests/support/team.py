"""Callers other than root."""

import secrets

import httpx

from . import runtime


class Member:
    """A new token, of a new project unless one is named."""

    def __init__(self, daemon, role="user", project=None, ttl="1h", **settings):
        self.project, self.name = project or f"p{secrets.token_hex(4)}", f"{role}-{secrets.token_hex(4)}"
        if not project:
            daemon.http.put(f"/projects/{self.project}", json=settings).raise_for_status()
        wanted = {"name": self.name, "role": role, "project": self.project, "ttl": ttl}
        self.url, self.token = daemon.status()["url"], daemon.http.post("/tokens", json=wanted).json()["token"]
        self.connection = {"url": self.url, "token": self.token}
        self.env = {"HUTCH_URL": self.url, "HUTCH_TOKEN": self.token}
        self.headers = headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=60 * runtime.PATIENCE)
