"""The calls that only the agent of a microVM takes."""

import os

from .. import system
from ..agent import Agent
from ..connection import Connection
from .kernel import Linux


class MicroVmAgent(Agent):
    _kernel: Linux

    def do_wake(self, _: Connection, now: int, seed: str, disk: int, volumes: list[tuple[str, bool, str, int]]) -> None:
        """The first call after a boot or a restore. `volumes` are those that it does not have yet."""
        self._kernel.wake(now, bytes.fromhex(seed), self._hub)
        self._kernel.limit_disk(disk)
        for volume in volumes:
            self._kernel.volumes.mount(*volume)

    def do_limit_disk(self, _: Connection, size: int) -> None:
        self._kernel.limit_disk(size)

    def do_disk_room(self, _: Connection) -> int:
        return (disk := os.statvfs("/")).f_bavail * disk.f_frsize

    def do_delta(self, connection: Connection, since: int) -> object:
        system.unmount_others()
        return super().do_delta(connection, since)

    def do_write_out(self, _: Connection) -> None:
        self._kernel.volumes.write_out()

    def do_victims(self, _: Connection) -> object:
        return self._kernel.victims()
