"""How a sandbox begins, gets another machine, and ends."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from ..host.config import Limits
from ..images import base
from ..models.access import Bucket, check_apart
from ..models.errors import ConflictError, NotFoundError, NotRunningError, UnavailableError
from ..models.records import LASTING_CAUSES, SandboxInfo, State
from ..models.requests import CreateSandbox, NewSandbox
from ..models.units import format_duration
from ..store import sandboxes as stored
from ..store.database import Database
from ..telemetry import metrics
from ..telemetry.logs import log
from . import buckets
from .access import Access, mount_id
from .admission import Admission
from .attachments import Attachments
from .background import Background
from .capacity import Capacity
from .directory import Directory
from .ledger import Also, Changes, Ledger, check_replay, fingerprint, from_now
from .machine import Machine, limits_of
from .microvms import write_out
from .origin import Origin, Reach, as_written, check_fit
from .origins import Origins
from .pools import Pools
from .sandbox import Sandbox
from .snapshots.catalog import Catalog
from .workshop import Workshop

_EMULATED = "; emulated, since KVM does not work here"
_NOT_PAUSED: Changes = {"paused_by": None, "paused_in": None, "unflushed": []}


def _always() -> bool:
    return True


class Lifecycle:
    """While it is `closing`, nothing gets a machine."""

    def __init__(
        self,
        workshop: Workshop,
        database: Database,
        ledger: Ledger,
        directory: Directory,
        snapshots: Catalog,
        origins: Origins,
        pools: Pools,
        capacity: Capacity,
        access: Access,
        attachments: Attachments,
        admission: Admission,
        background: Background,
    ) -> None:
        self.closing, self.access, self.attachments, self.admission = False, access, attachments, admission
        self._workshop, self._database, self._ledger, self._directory = workshop, database, ledger, directory
        self._snapshots, self._origins, self._pools = snapshots, origins, pools
        self._capacity, self._background = capacity, background

    async def create(
        self, project: str, request: CreateSandbox, key: str | None, annotations: Mapping[str, object] = {}
    ) -> tuple[Sandbox, bool]:
        """A sandbox that is ready for a command, and whether it is new. A retry with the same `key` makes no other."""
        mark = fingerprint(request)
        while existing := self._directory.keyed(project, key) or self._directory.named(project, request.name):
            async with existing.changing:
                if not self._directory.holds(existing):
                    continue
            if key and existing.record.idempotency_key == key:
                check_replay(existing.record.fingerprint, mark)
                return existing, False
            if not request.reuse:
                holder = f"Sandbox {existing.info.id} ({existing.info.state})"
                raise ConflictError(f"{holder} has the name {request.name!r}. Destroy it, or ask to reuse it.")
            if existing.info.state != "failed":
                return existing, False
            # So that a bad request destroys nothing.
            wanted = self.describe(project, origin := self._origin(project, request), request, request.runtime)
            await self._origins.fitted(origin, wanted.runtime, limits_of(wanted))
            await self.destroy(existing, "replaced by a new sandbox of the same name")
        origin = self._origin(project, request)
        info = replace(self.describe(project, origin, request, request.runtime), name=request.name)
        try:
            record = stored.SandboxRecord(info, "", key, mark, annotations=dict(annotations))
            return await self.start(record, origin, request.env, request.mounts), True
        except stored.KeyUsed:  # By a sandbox that has since been destroyed.
            (record,) = await self._database.run(stored.with_keys, project, [str(key)])
            check_replay(record.fingerprint, mark)
            return Sandbox(record), False

    def describe(self, project: str, origin: Origin, request: NewSandbox, runtime: str | None = None) -> SandboxInfo:
        runtime = runtime or (origin.snapshot.runtime if origin.snapshot else origin.recipe.kind)
        defaults = limits_of(origin.snapshot) if origin.snapshot else self._workshop.limits
        limits = {name: getattr(request, name) or getattr(defaults, name) for name in Limits.model_fields}
        check_fit(origin, runtime, limits["memory"], limits["disk"], limits["cpus"])
        snapshot = origin.snapshot.id if origin.snapshot else None
        reach = origin.reach or Reach(network=self.access.default)
        return SandboxInfo(
            id=secrets.token_hex(8),
            name=None,
            project=project,
            node=self._workshop.node,
            state="starting",
            image=origin.image,
            runtime=runtime,
            network=request.network.applied_to(reach.network) if request.network else reach.network,
            secrets=reach.secrets if request.secrets is None else request.secrets,
            volumes=as_written(origin),
            **limits,
            tags=request.tags,
            warm=False,
            created_at=datetime.now(UTC),
            lease=request.lease,
            workdir=origin.recipe.settings.workdir,
            user=origin.recipe.settings.user,
            ttl=request.ttl,
            on_expiry=request.on_expiry or "destroy",
            idle_pause=request.idle_pause,
            snapshot=snapshot,
            head=snapshot,
        )

    async def start(
        self,
        record: stored.SandboxRecord,
        origin: Origin,
        env: Mapping[str, str],
        mounts: Mapping[str, Bucket] = {},
        tentative: bool = False,
    ) -> Sandbox:
        """A crash undoes one that is `tentative`, until its machine is marked as used."""
        info, reach = record.info, origin.reach or Reach()
        info.mounts, record.mount_keys = dict(reach.mounts), dict(reach.mount_keys)
        for path, bucket in mounts.items():
            info.mounts[path], record.mount_keys[path] = self.access.seal(info.project, bucket)
            if path in reach.mounts and mount_id(path, reach.mounts[path]) != mount_id(path, info.mounts[path]):
                raise ConflictError(f"The snapshot has {reach.mounts[path]['url']} mounted at {path}.")
        check_apart([*info.volumes, *info.mounts])
        self.attachments.check_free(info)
        self.admission.check(record)
        record.env = dict(env) if origin.snapshot else None
        self._directory.add(sandbox := Sandbox(record))
        await sandbox.changing.acquire()
        await self._background.finish(self._start(sandbox, origin, {**origin.env, **env}, list(mounts), tentative))
        return sandbox

    async def move(
        self,
        sandbox: Sandbox,
        origin: Origin,
        changes: Changes,
        event: tuple[str, str],
        also: Also | None = None,
        resumed: list[int] | None = None,
    ) -> Machine | None:
        """Has it run on a new machine, and returns the old one, killed. The caller holds `sandbox.changing`.

        Its channel is left for the caller to resume.
        """
        old = sandbox.machine
        info = replace(sandbox.info, **{k: v for k, v in changes.items() if k in vars(sandbox.info)})
        record = replace(sandbox.record, info=info, mount_keys=changes.get("mount_keys", sandbox.record.mount_keys))

        async def bind(warm: bool, machine: Machine, seconds: float) -> None:
            await self._claim(machine, record, {**origin.env, **(record.env or {})}, seconds, resumed)

        async with contextlib.AsyncExitStack() as undo:
            if not old:
                await self._admit(sandbox)
                undo.callback(self._capacity.release)
            machine = await self._get_machine(info, origin, bind)
            undo.push_async_callback(machine.destroy)
            machine.mark_disposable(True)
            machine.mark_used()
            if old:
                old.mark_disposable(True)
                undo.callback(old.mark_disposable, False)
            running: Changes = {"state": "running", "machine": machine.id, **_NOT_PAUSED}
            await self._ledger.record(sandbox, changes | running, event, also)
            undo.pop_all()
        if old:
            old.kill()
        machine.mark_disposable(False)
        sandbox.machine, sandbox.ending = machine, None
        return old

    async def destroy(self, sandbox: Sandbox, reason: str = "on request") -> None:
        """Works in any state, and again."""
        if sandbox.queueing and not sandbox.queueing.expired():
            sandbox.queueing.reschedule(0)
        if sandbox.machine and sandbox.changing.locked():  # So that no save keeps this waiting.
            sandbox.ending = sandbox.ending or ("destroyed", reason)
            sandbox.machine.kill()
        await self.end(sandbox, "destroyed", reason)

    async def end(self, sandbox: Sandbox, state: State, reason: str, due: Callable[[], bool] = _always) -> None:
        """Unless it is no longer `due` when its turn comes."""
        if state == "destroyed" and (machine := sandbox.machine) and not sandbox.changing.locked() and due():
            await write_out(machine.channel, machine.manifest)
        await self._background.finish(self._end(sandbox, state, reason, due))

    async def take_back(self, record: stored.SandboxRecord) -> None:
        """Undoes a create whose caller never got the sandbox."""
        if sandbox := self._directory.keyed(record.info.project, record.idempotency_key):
            await self.destroy(sandbox)
        await self._database.run(stored.erase, record.info)

    async def extend(self, sandbox: Sandbox, ttl: float | None) -> None:
        message = f"expires in {format_duration(ttl)}" if ttl else "no longer expires"
        await self._change(sandbox, {"ttl": ttl, "expires_at": from_now(ttl)}, ("extended", message))

    async def set_lease(self, sandbox: Sandbox, seconds: float | None) -> None:
        """Only the length of a lease is stored: after a restart, its holder gets a whole one to come back in."""
        if sandbox.info.lease != seconds or not self._directory.holds(sandbox):
            await self._change(sandbox, {"lease": seconds}, None)

    async def adopt(self, record: stored.SandboxRecord, machine: Machine | None) -> None:
        if machine and machine.unused:  # Its create never returned, and may be tried again.
            await self._database.run(stored.erase, record.info)
            await machine.destroy()
            return
        self._directory.add(sandbox := Sandbox(record))
        if machine:
            machine.resume_claim(sandbox.info)
            self.access.grant(machine, record)
            self._capacity.sandboxes += 1
            sandbox.machine = machine
            await sandbox.channel.resume(machine.port)
        if sandbox.info.state == "running" and not (machine and machine.alive):
            await self._end(sandbox, "failed", "it ended while the daemon was not running")
        self._ledger.on_change(sandbox)

    def _origin(self, project: str, request: CreateSandbox) -> Origin:
        self.access.check_secrets(project, request.secrets or [], request.env)
        return self.attachments.attach(project, self._bare_origin(project, request), request.volumes)

    def _bare_origin(self, project: str, request: CreateSandbox) -> Origin:
        if request.snapshot:
            return self._origins.of_snapshot(self._snapshots.find(project, request.snapshot))
        try:
            return self._origins.of_image(project, request.image or base.NAME)
        except NotFoundError:
            if any(each.info.name == request.image for each in self._snapshots.requested(project)):
                raise NotFoundError(f"{request.image!r} is a snapshot, not an image. Give it as `snapshot`.") from None
            raise

    async def _start(
        self, sandbox: Sandbox, origin: Origin, env: dict[str, str], to_mount: list[str], tentative: bool
    ) -> None:
        """Releases `sandbox.changing`, which the caller took before anybody else could see the sandbox."""
        info = sandbox.info
        try:
            async with contextlib.AsyncExitStack() as undo:
                undo.callback(self._directory.remove, sandbox)
                with metrics.CREATE.labels("admission").time():
                    await self._admit(sandbox)
                undo.callback(self._capacity.release)
                machine = await self._get_machine(info, origin, partial(self._bind, sandbox, env))
                undo.push_async_callback(machine.destroy)
                undo.push_async_callback(self._database.run, stored.erase, info)
                for path in to_mount:
                    await buckets.mount(machine, path, info.mounts[path])
                undo.pop_all()
            if not tentative:
                machine.mark_used()
            info.state, sandbox.machine = "running", machine
            await sandbox.channel.resume(machine.port)
            sandbox.channel.unused_since = time.monotonic()
            self._ledger.on_change(sandbox)
        finally:
            sandbox.changing.release()

    async def _get_machine(
        self, info: SandboxInfo, origin: Origin, bind: Callable[[bool, Machine, float], Awaitable[None]]
    ) -> Machine:
        began = time.monotonic()

        async def timed_bind(warm: bool, machine: Machine, seconds: float) -> None:
            metrics.CREATE.labels("machine").observe(time.monotonic() - began)
            with metrics.CREATE.labels("claim").time():
                await bind(warm, machine, seconds)

        fitted = await self._origins.fitted(origin, info.runtime, limits_of(info))
        with metrics.by_status(metrics.PROVISION):
            return await self._pools.claim(info.project, fitted, timed_bind)

    async def _admit(self, sandbox: Sandbox) -> None:
        if self.closing:
            raise UnavailableError("The daemon is shutting down.")
        try:
            async with asyncio.timeout(None) as sandbox.queueing:
                await self._capacity.admit()
        except TimeoutError:
            raise NotRunningError(f"Sandbox {sandbox.label} was destroyed while it waited for room.") from None
        finally:
            sandbox.queueing = None

    async def _bind(self, sandbox: Sandbox, env: dict[str, str], warm: bool, machine: Machine, seconds: float) -> None:
        """The record is written while the agent takes the claim. Either both happen or neither stands."""
        info = sandbox.info
        sandbox.record.machine, info.warm, info.expires_at = machine.id, warm, from_now(info.ttl)
        running = replace(sandbox.record, info=replace(info, state="running"))
        claimed, recorded = await asyncio.gather(
            self._claim(machine, sandbox.record, env, seconds),
            self._database.run(
                stored.insert, running, _provenance(info) + _EMULATED * machine.manifest.recipe.emulated
            ),
            return_exceptions=True,
        )
        if recorded:
            raise recorded
        if claimed:
            await self._database.run(stored.erase, info)
            raise claimed

    async def _claim(
        self,
        machine: Machine,
        record: stored.SandboxRecord,
        env: Mapping[str, str],
        seconds: float,
        resumed: list[int] | None = None,
    ) -> None:
        self.access.grant(machine, record)
        with metrics.by_status(metrics.AGENT_CONNECT):
            await machine.claim(record.info, env, self.access.for_agent(record.info), seconds, resumed)

    async def _change(self, sandbox: Sandbox, changes: Changes, event: tuple[str, str] | None) -> None:
        async with sandbox.changing:
            if not self._directory.holds(sandbox) or (sandbox.ending and sandbox.ending[0] == "destroyed"):
                raise sandbox.not_running()
            await self._ledger.record(sandbox, changes, event)
            self._ledger.on_change(sandbox)

    async def _end(self, sandbox: Sandbox, state: State, reason: str, due: Callable[[], bool] = _always) -> None:
        async with sandbox.changing:
            if not self._directory.holds(sandbox) or sandbox.info.state == state or not due():
                return
            changes: Changes = {"state": state, **_NOT_PAUSED}
            if sandbox.info.state != "failed":  # Why it failed says more than why it was cleared away.
                changes |= {"reason": reason, "ended_at": datetime.now(UTC)}
            if state == "destroyed":
                changes |= {"env": None, "mount_keys": {}}
            if state == "failed":
                if sandbox.machine:
                    sandbox.info.console = sandbox.machine.read_console()
                changes["console"] = sandbox.info.console
            # The machine is killed first: it must go even if the record cannot be written, and never outlive it.
            if machine := sandbox.machine:
                sandbox.machine, sandbox.ending = None, (state, reason)
                sandbox.channel.close(sandbox.not_running)
                machine.kill()
            try:
                await self._ledger.record(sandbox, changes, (state, reason))
                log.info(f"sandbox {state}", sandbox=sandbox.info.id, reason=reason)
                sandbox.channel.close(sandbox.not_running)
                if state == "destroyed":
                    self._directory.remove(sandbox)
                self._ledger.on_change(sandbox)
            finally:
                if machine:
                    self._capacity.release()
                    await machine.destroy()
        if state == "destroyed" and (sandbox.info.head or not machine or sandbox.info.generation):
            own = [s for s in self._snapshots if s.info.sandbox == sandbox.info.id]
            await self._snapshots.delete(s for s in own if s.info.taken_by not in LASTING_CAUSES)


def _provenance(info: SandboxInfo) -> str:
    if info.forked_from:
        return f"as a fork of {info.forked_from}"
    how = "from the warm pool" if info.warm else "cold start"
    return f"from snapshot {info.snapshot}, {how}" if info.snapshot else how
