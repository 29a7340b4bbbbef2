"""Writes down who has changed what. Commands and bodies are left out, as they may hold secrets."""

import time
from urllib.parse import parse_qs

from starlette.types import Scope

from ..store.backlog import Backlog

_TRICKLE_SECONDS, _MOST_TRICKLES, _MOST_TARGETS = 600, 10_000, 1000


class Auditing:
    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog
        self._trickles: dict[tuple[object, ...], float] = {}

    def record(self, scope: Scope, interface: str, action: str, status: int, trickle: bool = False) -> None:
        """Of a `trickle` that goes on, one request in ten minutes."""
        caller, path, targets = scope["caller"], scope["path"][:500], list(dict.fromkeys(scope.get("targets", ())))
        if ticket := scope.get("path_params", {}).get("ticket"):
            path = path.replace(ticket, "-")
        if trickle:
            now, key = time.monotonic(), (caller.id, path, status, *targets)
            if now < self._trickles.get(key, 0):
                return
            if len(self._trickles) >= _MOST_TRICKLES:
                self._trickles.clear()
            self._trickles[key] = now + _TRICKLE_SECONDS
        if b"path=" in (query := scope["query_string"]):
            path += "".join(f" {file:.500}" for file in parse_qs(query.decode("latin-1")).get("path", [])[-1:])
        who = {"project": caller.project, "token": caller.name, "address": (scope.get("client") or [None])[0]}
        what = {"interface": interface, "action": action, "path": path.replace("\0", "\ufffd")}
        self._backlog.audit(entry := who | what | {"targets": targets[:_MOST_TARGETS], "status": status})
        if (other := scope.get("concerns", caller.project)) != caller.project and status < 400:
            self._backlog.audit(entry | {"project": other, "token": caller.name and f"{caller.project}/{caller.name}"})
