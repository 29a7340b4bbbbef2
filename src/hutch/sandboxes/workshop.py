"""The parts that this node's machines are made from."""

import hashlib
import os
from dataclasses import dataclass

from ..home import Home
from ..host import packages
from ..host.cache import Cache, content_key
from ..host.cgroup_tree import CgroupTree
from ..host.config import Config
from ..host.disks import DiskMaker
from ..images.agent import agent_archive
from ..images.base import Image, base_image
from ..models.errors import HostError, InvalidError, NotFoundError
from ..network.hub import Hub
from ..runtimes.gvisor.driver import Gvisor
from ..runtimes.gvisor.install import find_runsc
from ..runtimes.interface import Runtime


@dataclass(frozen=True)
class Supplies:
    """What set-up provides."""

    runtime: Runtime
    base: Image
    agent: bytes

    @classmethod
    def gather(cls, cache: Cache, config: Config) -> "Supplies":
        """Installs, downloads and builds whatever is missing."""
        packages.require(packages.TO_RUN)
        runtime = Gvisor(*find_runsc(cache, config.setup))
        base = base_image(cache, config.setup)
        return cls(runtime, base, agent_archive(cache, base))


class Workshop:
    def __init__(self, home: Home, config: Config, supplies: Supplies, hub: Hub) -> None:
        self.directory, self.limits, self.hub = home.machines, config.limits, hub
        self.runtime, self.agent, self._base = supplies.runtime, supplies.agent, supplies.base
        self._agent_key = hashlib.sha256(self.agent).hexdigest()
        self.disks = DiskMaker(self.directory)
        try:
            self.cgroups = CgroupTree(f"hutch-{content_key(os.fsencode(home.path))[:8]}")
        except OSError as error:
            raise HostError(f"Cannot set up cgroups: {error}. Run `hutch doctor`.") from error

    def image(self, name: str) -> Image:
        if name != self._base.name:
            raise NotFoundError(f"There is no image {name!r}. The only image is {self._base.name!r}.")
        return self._base

    def check_runtime(self, name: str | None) -> None:
        if name not in (None, self.runtime.name):
            raise InvalidError(f"There is no runtime {name!r}. The only runtime is {self.runtime.name!r}.")

    def edition(self, image: str) -> str:
        """Changes whenever a machine started now would differ from one started earlier."""
        return content_key(self.runtime.build, str(self.image(image).rootfs), self._agent_key)
