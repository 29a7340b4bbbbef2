"""Tokens, which are all in memory, and the credentials that are derived from them and end with them."""

import asyncio
import hmac
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import get_args

from ..host.durable import write_durably
from ..host.keyring import Keyring
from ..models.errors import ConflictError, ForbiddenError, NotFoundError, QuotaError
from ..models.team import DEFAULT_PROJECT, Role, TokenInfo
from ..models.team_requests import CreateToken
from ..store import tokens as stored
from ..store.database import Database

_HOME_TOKEN = DEFAULT_PROJECT, "admin"
_ROLES: tuple[Role, ...] = get_args(Role)
_MOST_A_PROJECT = 1000
_SESSION, _SESSION_SECONDS = "hutch_session.", 12 * 3600


@dataclass(frozen=True)
class Caller:
    """`id` is its token's, and no secret. Root on the socket has no `name`."""

    id: str
    project: str
    name: str | None
    role: Role
    expires_at: float = float("inf")

    @property
    def is_operator(self) -> bool:
        return (self.project, self.role) == (DEFAULT_PROJECT, "admin")

    def require(self, role: Role, of_the_host: bool = False) -> None:
        """What is `of_the_host` is for the default project alone."""
        if _ROLES.index(self.role) < _ROLES.index(role):
            raise ForbiddenError(f"That needs the role {role}, and token {self.name} has the role {self.role}.")
        if of_the_host and self.project != DEFAULT_PROJECT:
            raise ForbiddenError(f"That concerns the whole host, and needs the role {role} in {DEFAULT_PROJECT}.")


class Tokens:
    """`on_revoked` is called once a token has gone."""

    root: Caller

    def __init__(self, database: Database, keyring: Keyring) -> None:
        self.on_revoked: Callable[[], object] = lambda: None
        self._database, self._keyring, self._writing = database, keyring, asyncio.Lock()
        self._infos: dict[str, TokenInfo] = {}
        self._by_digest: dict[str, Caller] = {}
        self._by_id: dict[str, Caller] = {}

    async def load(self, file: Path) -> None:
        """Removing the home's token `file` and restarting is how to replace that one."""
        self._index(await self._database.run(stored.by_digest))
        if not self._named(*_HOME_TOKEN) or not file.exists():
            file.unlink(missing_ok=True)
            info = TokenInfo(_HOME_TOKEN[1], DEFAULT_PROJECT, "admin", datetime.now(UTC), None)
            write_durably(file, await self._issue(info))
        self.root = replace(self._by_digest[str(self._named(*_HOME_TOKEN))], name=None)

    def identify(self, token: bytes) -> Caller | None:
        if not token.startswith(_SESSION.encode()):
            return self._unexpired(self._by_digest.get(stored.digest(token)))
        expiry, _, shown = token.removeprefix(_SESSION.encode()).partition(b".")
        if not (caller := self.holder(f"session {expiry!r}", shown)):
            return None
        return self._unexpired(replace(caller, expires_at=min(caller.expires_at, int(expiry))))

    def with_id(self, id: str) -> Caller | None:
        return self._unexpired(self._by_id.get(id))

    def is_live(self, caller: Caller) -> bool:
        return caller.id in self._by_id and bool(self._unexpired(caller))

    def derive(self, caller: Caller, purpose: str) -> str:
        return f"{caller.id}.{self._keyring.sign(f'token {caller.id} for {purpose}').hex()}"

    def holder(self, purpose: str, shown: bytes) -> Caller | None:
        """Whom `shown` was derived for."""
        caller = self.with_id(shown.partition(b".")[0].decode("latin-1"))
        return caller if caller and hmac.compare_digest(self.derive(caller, purpose).encode(), shown) else None

    def session_for(self, caller: Caller) -> str:
        expiry = b"%d" % min(time.time() + _SESSION_SECONDS, caller.expires_at)
        return f"{_SESSION}{expiry.decode()}.{self.derive(caller, f'session {expiry!r}')}"

    def describe(self, project: str | None) -> list[TokenInfo]:
        """Without a `project`, those of all."""
        return [info for info in self._infos.values() if project in (None, info.project)]

    async def create(self, project: str, request: CreateToken) -> TokenInfo:
        """It takes the place of an expired one with its name. Must not be cancelled."""
        async with self._writing:
            if self._unexpired(self._by_digest.get(self._named(project, request.name) or "")):
                raise ConflictError(f"Project {project} has a token called {request.name}. Revoke that first.")
            if len(self.describe(project)) >= _MOST_A_PROJECT:
                raise QuotaError(f"Project {project} has {_MOST_A_PROJECT} tokens. Revoke some first.")
            now = datetime.now(UTC)
            expiry = now + timedelta(seconds=request.ttl) if request.ttl else None
            info = TokenInfo(request.name, project, request.role, now, expiry)
            return replace(info, token=await self._issue(info))

    async def revoke(self, project: str, name: str) -> None:
        """Must not be cancelled."""
        if (project, name) == _HOME_TOKEN:
            raise ConflictError("That is the home's own token. To replace it, remove its file and restart the daemon.")
        async with self._writing:
            if not (digest := self._named(project, name)):
                raise NotFoundError(f"Project {project} has no token {name!r:.80}. If it is another's, name that.")
            await self._database.run(stored.remove, self._infos[digest])
            self._index({key: info for key, info in self._infos.items() if key != digest})
        self.on_revoked()

    async def _issue(self, info: TokenInfo) -> str:
        digest = stored.digest((token := f"hutch_{secrets.token_urlsafe(32)}").encode())
        await self._database.run(stored.replace, info, digest)
        earlier = self._named(info.project, info.name)
        self._index({key: each for key, each in self._infos.items() if key != earlier} | {digest: info})
        return token

    def _index(self, infos: dict[str, TokenInfo]) -> None:
        self._infos, self._by_digest = infos, {}
        for digest, info in infos.items():
            expiry = info.expires_at.timestamp() if info.expires_at else float("inf")
            self._by_digest[digest] = Caller(digest[:16], info.project, info.name, info.role, expiry)
        self._by_id = {caller.id: caller for caller in self._by_digest.values()}

    def _named(self, project: str, name: str) -> str | None:
        return next((key for key, info in self._infos.items() if (info.project, info.name) == (project, name)), None)

    @staticmethod
    def _unexpired(caller: Caller | None) -> Caller | None:
        return caller if caller and time.time() < caller.expires_at else None
