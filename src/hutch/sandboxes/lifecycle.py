"""Every change in a sandbox's state."""

import asyncio
import contextlib
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, TypeVar

from ..host.backoff import attempts
from ..host.cache import content_key
from ..models.errors import ConflictError, NotRunningError, UnavailableError
from ..models.records import SandboxInfo, State
from ..models.requests import CreateSandbox
from ..models.units import format_duration, format_size
from ..store import sandboxes as stored
from ..store.database import Database
from ..telemetry.logs import log
from .background import Background
from .capacity import Capacity
from .directory import Directory
from .machine import Machine
from .memory import MemoryGuard
from .pools import Pools
from .sandbox import Sandbox
from .workshop import Workshop

R = TypeVar("R")
_RECORD_RETRY_SECONDS = 86400


def _always() -> bool:
    return True


class Lifecycle:
    def __init__(
        self,
        node: str,
        workshop: Workshop,
        database: Database,
        directory: Directory,
        pools: Pools,
        capacity: Capacity,
        background: Background,
    ) -> None:
        self._node, self._workshop, self._database, self._directory = node, workshop, database, directory
        self._pools, self._capacity, self._background = pools, capacity, background

    async def create(self, project: str, request: CreateSandbox, key: str | None) -> tuple[SandboxInfo, bool]:
        """A sandbox that is ready for a command, and whether it is new. A retry with the same `key` makes no other."""
        self._workshop.image(request.image)
        self._workshop.check_runtime(request.runtime)
        fingerprint = content_key(repr(vars(request)))
        while existing := self._directory.keyed(project, key) or self._directory.named(project, request.name):
            async with existing.changing:
                if not self._directory.holds(existing):
                    continue
            if key and existing.record.idempotency_key == key:
                return _replay(existing.record, fingerprint), False
            if not request.reuse:
                holder = f"Sandbox {existing.info.id} ({existing.info.state})"
                raise ConflictError(f"{holder} has the name {request.name!r}. Destroy it, or ask to reuse it.")
            if existing.info.state == "running":
                return existing.info, False
            await self.destroy(existing, "replaced by a new sandbox of the same name")
        sandbox = Sandbox(stored.SandboxRecord(self._describe(project, request), "", key, fingerprint))
        self._directory.add(sandbox)
        await sandbox.changing.acquire()
        try:
            await self._to_the_end(self._start(sandbox, request))
        except stored.KeyUsed:  # By a sandbox that has since been destroyed.
            return _replay(await self._database.run(stored.with_key, project, str(key)), fingerprint), False
        return sandbox.info, True

    async def destroy(self, sandbox: Sandbox, reason: str = "on request") -> None:
        """Works in any state, and again."""
        if sandbox.queueing and not sandbox.queueing.expired():
            sandbox.queueing.reschedule(0)
        await self._to_the_end(self._end(sandbox, "destroyed", reason))

    def fail(self, sandbox: Sandbox, reason: str) -> None:
        self._end_behind(sandbox, "failed", reason)

    async def extend(self, sandbox: Sandbox, ttl: float | None) -> None:
        message = f"expires in {format_duration(ttl)}" if ttl else "no longer expires"
        await self._change(sandbox, {"expires_at": _from_now(ttl)}, ("extended", message))
        self._schedule_expiry(sandbox)

    async def renew_lease(self, sandbox: Sandbox, seconds: float) -> None:
        """Only the length of a lease is stored: after a restart, its holder gets a whole one to come back in."""
        if sandbox.info.lease != seconds or not sandbox.machine:
            await self._change(sandbox, {"lease": seconds}, None)
        self._schedule_lease(sandbox)

    async def adopt(self, record: stored.SandboxRecord, machine: Machine | None) -> None:
        if machine and machine.unused:  # Its create never returned, and may be tried again.
            await self._database.run(stored.erase, record.info)
            await machine.destroy()
            return
        sandbox = Sandbox(record)
        self._directory.add(sandbox)
        if machine:
            machine.resume_claim(sandbox.info)
            self._capacity.sandboxes += 1
            sandbox.machine = machine
        if sandbox.info.state == "running" and not (machine and machine.alive):
            await self._end(sandbox, "failed", "it ended while the daemon was not running")
        self._supervise(sandbox)

    def note(self, sandbox: Sandbox, type: str, message: str) -> None:
        self._background.start(self._database.run(stored.add_event, sandbox.info, type, message), must_finish=True)

    def _describe(self, project: str, request: CreateSandbox) -> SandboxInfo:
        defaults = self._workshop.limits
        return SandboxInfo(
            id=secrets.token_hex(8),
            name=request.name,
            project=project,
            node=self._node,
            state="starting",
            image=request.image,
            runtime=self._workshop.runtime.name,
            network=request.network,
            cpus=request.cpus or defaults.cpus,
            memory=request.memory or defaults.memory,
            disk=request.disk or defaults.disk,
            processes=request.processes or defaults.processes,
            tags=request.tags,
            warm=False,
            created_at=datetime.now(UTC),
            lease=request.lease,
        )

    async def _start(self, sandbox: Sandbox, request: CreateSandbox) -> None:
        """Releases `sandbox.changing`, which the caller took before anybody else could see the sandbox."""
        info = sandbox.info
        try:
            async with contextlib.AsyncExitStack() as undo:
                undo.callback(self._directory.remove, sandbox)
                await self._admit(sandbox)
                undo.callback(self._capacity.release)
                machine = await self._pools.claim(info, partial(self._bind, sandbox, request))
                undo.pop_all()
            machine.mark_used()
            info.state, sandbox.machine = "running", machine
            self._supervise(sandbox)
        finally:
            sandbox.changing.release()

    async def _admit(self, sandbox: Sandbox) -> None:
        try:
            async with asyncio.timeout(None) as sandbox.queueing:
                await self._capacity.admit()
        except TimeoutError:
            raise NotRunningError(f"Sandbox {sandbox.label} was destroyed while it waited for room.") from None
        finally:
            sandbox.queueing = None

    async def _bind(self, sandbox: Sandbox, request: CreateSandbox, machine: Machine, seconds: float) -> None:
        """The record is written while the agent takes the claim. Either both happen or neither stands."""
        info = sandbox.info
        sandbox.record.machine, info.expires_at = machine.id, _from_now(request.ttl)
        running = replace(sandbox.record, info=replace(info, state="running"))
        claimed, recorded = await asyncio.gather(
            machine.claim(info, request.env, seconds),
            self._database.run(stored.insert, running, "from the warm pool" if info.warm else "cold start"),
            return_exceptions=True,
        )
        if recorded:
            raise recorded
        if claimed:
            await self._database.run(stored.erase, info)
            raise claimed

    def _supervise(self, sandbox: Sandbox) -> None:
        self._schedule_expiry(sandbox)
        self._schedule_lease(sandbox)
        if not (machine := sandbox.machine):
            return
        memory = MemoryGuard(machine, sandbox.info.memory, lambda message: self.note(sandbox, "oom", message))
        limit = f"its memory limit of {format_size(sandbox.info.memory)}"

        async def guard_memory() -> None:
            with contextlib.suppress(OSError):  # The cgroup has gone with the sandbox.
                await memory.run()
                self.fail(sandbox, f"out of memory: killing processes did not bring it under {limit}")

        def died(how: str) -> None:
            with contextlib.suppress(OSError):
                if memory.at_limit:
                    how = f"out of memory: it reached {limit}, and {how}"
                elif machine.cgroup.oom_kills():
                    how = f"out of memory: the host's kernel killed it, and {how}"
                elif machine.cgroup.tasks_refused():
                    how = f"it started too many processes, and {how}"
            sandbox.ending = "failed", how
            machine.channel.close(sandbox.not_running)
            self.fail(sandbox, how)

        sandbox.guard = self._background.start(guard_memory())
        machine.when_it_exits(died)

    async def _change(self, sandbox: Sandbox, changes: dict[str, Any], event: tuple[str, str] | None) -> None:
        async with sandbox.changing:
            if not self._directory.holds(sandbox):
                raise sandbox.not_running()
            await self._record(sandbox, changes, event)

    async def _record(self, sandbox: Sandbox, changes: dict[str, Any], event: tuple[str, str] | None) -> None:
        await self._database.run(stored.update, sandbox.info, changes, event)
        vars(sandbox.info).update(changes)

    async def _end(self, sandbox: Sandbox, state: State, reason: str, due: Callable[[], bool] = _always) -> None:
        async with sandbox.changing:
            if not self._directory.holds(sandbox) or sandbox.info.state == state or not due():
                return
            changes: dict[str, Any] = {"state": state}
            if sandbox.info.state != "failed":  # Why it failed says more than why it was cleared away.
                changes |= {"reason": reason, "ended_at": datetime.now(UTC)}
            if state == "failed":
                if sandbox.machine:
                    sandbox.info.console = sandbox.machine.read_console()
                changes["console"] = sandbox.info.console
            # The machine is killed first: it must go even if the record cannot be written, and never outlive it.
            if machine := sandbox.machine:
                _cancel(sandbox.guard)
                sandbox.machine, sandbox.ending = None, (state, reason)
                machine.kill(sandbox.not_running)
            try:
                await self._record(sandbox, changes, (state, reason))
                log.info(f"sandbox {state}", sandbox=sandbox.info.id, reason=reason)
                if state == "destroyed":
                    self._directory.remove(sandbox)
                    _cancel(*sandbox.deadlines.values())
            finally:
                if machine:
                    self._capacity.release()
                    await machine.destroy()

    def _end_behind(self, sandbox: Sandbox, state: State, reason: str, due: Callable[[], bool] = _always) -> None:
        async def until_recorded() -> None:
            async for _ in attempts(_RECORD_RETRY_SECONDS, first=0.5, longest=30):
                with contextlib.suppress(UnavailableError):
                    await self._to_the_end(self._end(sandbox, state, reason, due))
                    return

        self._background.start(until_recorded())

    def _schedule_expiry(self, sandbox: Sandbox) -> None:
        expires_at = sandbox.info.expires_at
        left = (expires_at - datetime.now(UTC)).total_seconds() if expires_at else None
        self._destroy_in(left, sandbox, "its time to live ended")

    def _schedule_lease(self, sandbox: Sandbox) -> None:
        self._destroy_in(sandbox.info.lease, sandbox, "its client stopped renewing its lease")

    def _destroy_in(self, seconds: float | None, sandbox: Sandbox, reason: str) -> None:
        """Replaces the deadline for that reason, even one that has passed and is waiting its turn."""
        _cancel(sandbox.deadlines.pop(reason, None))
        if seconds is None:
            return

        def still_due() -> bool:
            return sandbox.deadlines.get(reason) is timer

        timer = asyncio.get_running_loop().call_later(
            seconds, self._end_behind, sandbox, "destroyed", reason, still_due
        )
        sandbox.deadlines[reason] = timer

    async def _to_the_end(self, work: Coroutine[Any, Any, R]) -> R:
        """Neither a caller that gives up nor a shutdown may leave a change half made."""
        return await asyncio.shield(self._background.start(work, must_finish=True))


def _replay(record: stored.SandboxRecord, fingerprint: str) -> SandboxInfo:
    if record.fingerprint != fingerprint:
        raise ConflictError("This Idempotency-Key was already used for a different request.")
    return record.info


def _from_now(seconds: float | None) -> datetime | None:
    return datetime.now(UTC) + timedelta(seconds=seconds) if seconds else None


def _cancel(*pending: asyncio.TimerHandle | asyncio.Task[None] | None) -> None:
    for each in pending:
        if each:
            each.cancel()
