"""Gets a sandbox's state into a snapshot that has no record yet."""

import asyncio
import contextlib
import errno
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from ...images.catalog import Images
from ...models.errors import BuildError, HostError, HostFullError, HutchError, disk_full
from ...models.records import SnapshotCause, SnapshotInfo
from ...store.snapshots import SnapshotRecord
from ...telemetry import metrics
from .. import buckets
from ..boots import Boots
from ..capacity import Capacity
from ..deltas import halt, receive_delta
from ..freeze import Freeze, InFlight
from ..machine import limits_of
from ..origin import Reach, as_written, refuse_second_writer
from ..origins import Origins
from ..sandbox import Sandbox
from .catalog import Catalog
from .snapshot import DELTA, Contents, Snapshot

FILES_ALONE = "Taking the files alone runs a copy of the sandbox, which"


class Capture:
    """A snapshot from here lasts for the length of its block, unless it is added to the catalog meanwhile."""

    def __init__(self, images: Images, catalog: Catalog, origins: Origins, boots: Boots, capacity: Capacity) -> None:
        self._images, self._catalog, self._vault = images, catalog, catalog.vault
        self._origins, self._boots, self._capacity = origins, boots, capacity

    @contextlib.asynccontextmanager
    async def memory(
        self, sandbox: Sandbox, cause: SnapshotCause, *, leaving: bool = False, gently: bool = False
    ) -> AsyncIterator[Snapshot]:
        """Of a running or a paused sandbox, whose `changing` the caller holds on entry.

        One that is `leaving` its machine stands still for the block, and goes on unless that has been killed.
        """
        if not (machine := sandbox.machine):
            if not sandbox.record.paused_in:
                raise sandbox.not_running()
            paused = self._catalog[sandbox.record.paused_in]
            async with self._catalog.opened(paused), self._draft(sandbox, cause, paused.contents) as snapshot:
                with _refusing_a_full_disk():
                    self._vault.link(paused.info.id, snapshot.info.id)
                snapshot.info.size = paused.info.size
                yield snapshot
            return
        contents = Contents(recipe=machine.manifest.recipe)
        contents.unflushed = (await buckets.flush(machine, sandbox.info, saving=True)).paths
        with _saving(sandbox):
            freeze = Freeze(machine, sandbox.channel)
        async with contextlib.AsyncExitStack() as after:
            snapshot = await after.enter_async_context(self._draft(sandbox, cause, contents))
            after.push_async_callback(freeze.thaw)
            with _saving(sandbox), self._capacity.promising_to_save(freeze.memory, freeze.size):
                began = time.monotonic()
                snapshot.contents.guest = await freeze.save(self._vault.state(snapshot.info.id), gently)
            snapshot.info.size = self._vault.size(snapshot.info.id)
            metrics.SNAPSHOT_TIME.observe(time.monotonic() - began)
            metrics.SNAPSHOT_SIZE.observe(snapshot.info.size)
            if leaving:
                freeze.stop()
            else:
                await freeze.thaw()
            yield snapshot

    @contextlib.asynccontextmanager
    async def files(self, source: Snapshot) -> AsyncIterator[Snapshot]:
        """From a snapshot of memory, by way of a copy that is halted. So they are all of one moment."""
        refuse_second_writer(as_written(origin := self._origins.of_snapshot(source)).values(), FILES_ALONE)
        info = replace(source.info, id=secrets.token_hex(8), files_only=True, tags={}, name=None)
        snapshot = Snapshot(SnapshotRecord(info, None))
        snapshot.contents = contents = Contents(
            recipe=source.contents.recipe.model_copy(update={"volumes": {}}),
            reach=source.contents.reach.model_copy(update={"mounts": {}, "mount_keys": {}}),
        )
        async with self._begun(snapshot):
            async with self._boots.scratch(info.project, origin, halt) as machine:
                with _refusing_a_full_disk():
                    into = self._vault.state(info.id) / DELTA
                    contents.env = await receive_delta(machine, self._images.parts, self._capacity, into)
            try:
                await self._images.check_delta(contents.recipe.rootfs, into)
            except BuildError as error:
                raise BuildError(f"These files could never be started from, so they are not kept. {error}") from None
            info.size = self._vault.size(info.id)
            yield snapshot

    async def seal(self, snapshot: Snapshot) -> None:
        """Makes it durable, and ready for its record."""
        with _refusing_a_full_disk():
            snapshot.contents.checksums = await self._vault.seal(snapshot.info.id)
        snapshot.record.contents = snapshot.contents.model_dump(mode="json")

    def _draft(
        self, sandbox: Sandbox, cause: SnapshotCause, contents: Contents
    ) -> contextlib.AbstractAsyncContextManager[Snapshot]:
        source = sandbox.info
        info = SnapshotInfo(
            id=secrets.token_hex(8),
            name=None,
            project=source.project,
            node=source.node,
            sandbox=source.id,
            # A pause is no step in the lineage.
            parent=None if cause == "pause" else source.head,
            taken_by=cause,
            files_only=False,
            size=0,
            image=source.image,
            runtime=source.runtime,
            **vars(limits_of(source)),
            tags={},
            created_at=self._catalog.next_moment(),
        )
        snapshot = Snapshot(SnapshotRecord(info, None))
        reach = Reach(
            network=source.network, secrets=source.secrets, mounts=source.mounts, mount_keys=sandbox.record.mount_keys
        )
        snapshot.contents = contents.model_copy(update={"reach": reach})
        return self._begun(snapshot)

    @contextlib.asynccontextmanager
    async def _begun(self, snapshot: Snapshot) -> AsyncIterator[Snapshot]:
        async with self._catalog.kept(snapshot):
            # What has only just been written needs no check.
            snapshot.check = asyncio.get_running_loop().create_future()
            snapshot.check.set_result(None)
            with _refusing_a_full_disk():
                self._vault.begin(snapshot.info.id)
            yield snapshot
            if snapshot.info.id in self._catalog:
                self._vault.settle(snapshot.info.id)


@contextlib.contextmanager
def _refusing_a_full_disk() -> Iterator[None]:
    try:
        yield
    except HutchError:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise disk_full() from error
        raise HostError(f"The snapshot could not be written: {error}") from error


@contextlib.contextmanager
def _saving(sandbox: Sandbox) -> Iterator[None]:
    try:
        with _refusing_a_full_disk():
            yield
    except HutchError as error:
        if sandbox.ending or not (sandbox.machine and sandbox.machine.alive):
            sandbox.ending = sandbox.ending or ("failed", "it stopped while it was being saved")
            raise sandbox.not_running() from error
        if isinstance(error, HostFullError | InFlight):
            raise
        raise HostError(f"Sandbox {sandbox.label} could not be saved: {str(error).rstrip('.')}.") from error
