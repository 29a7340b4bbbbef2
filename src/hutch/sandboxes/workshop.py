"""The parts that this node's machines are made from."""

import hashlib
import os
from dataclasses import dataclass

from ..home import Home
from ..host import packages
from ..host.cache import Cache, content_key
from ..host.cgroup_tree import CgroupTree
from ..host.checksums import checksum
from ..host.config import Config
from ..host.disks import DiskMaker
from ..host.parts import Parts
from ..images.agent import agent_archive
from ..images.base import BaseImage, base_image
from ..models.errors import HostError, InvalidError
from ..network.gateway import Gateway
from ..network.hub import Hub
from ..network.settings import egress_settings
from ..runtimes.gvisor.driver import Gvisor
from ..runtimes.gvisor.install import find_runsc
from ..runtimes.interface import Runtime
from .manifest import Manifest


@dataclass(frozen=True)
class Supplies:
    """What set-up provides."""

    runtime: Runtime
    base: BaseImage
    agent: bytes

    @classmethod
    def gather(cls, cache: Cache, config: Config) -> Supplies:
        """Installs, downloads and builds whatever is missing."""
        packages.require(packages.TO_RUN)
        runtime = Gvisor(*find_runsc(cache, config.setup))
        base = base_image(cache, config.setup)
        return cls(runtime, base, agent_archive(cache, base))


class Workshop:
    """`manifests` has that of every machine that there is, by its id."""

    def __init__(self, node: str, home: Home, config: Config, supplies: Supplies, hub: Hub) -> None:
        self.node, self.directory, self.limits, self.hub = node, home.machines, config.limits, hub
        self.gateway = Gateway(hub, home.path, egress_settings(config.network, home.authority))
        self.volumes = home.volumes
        self.runtime, self.agent = supplies.runtime, supplies.agent
        self.agent_key = hashlib.sha256(self.agent).hexdigest()
        self.manifests: dict[str, Manifest] = {}
        self.parts = Parts(home.parts)
        program = self.runtime.program
        self.runtime_part = self.parts.adopt(f"{program.name}-{checksum(program)[:16]}", program, immutable=False)
        self.disks = DiskMaker(self.directory)
        try:
            self.cgroups = CgroupTree(f"hutch-{content_key(os.fsencode(home.path))[:8]}")
        except OSError as error:
            raise HostError(f"Cannot set up cgroups: {error}. Run `hutch doctor`.") from error

    def check_runtime(self, name: str | None) -> None:
        if name not in (None, self.runtime.name):
            raise InvalidError(f"There is no runtime {name!r}. The only runtime is {self.runtime.name!r}.")
