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
from ..host.parts import Parts
from ..images.agent import agent_archive
from ..images.base import BaseImage, base_image
from ..models.errors import HostError
from ..models.fields import RuntimeName
from ..network.gateway import Gateway
from ..network.hub import Hub
from ..network.settings import egress_settings
from ..runtimes.catalog import Installed, install
from .manifest import Manifest
from .runtimes import Runtimes


@dataclass(frozen=True)
class Supplies:
    """What set-up provides. `runtime` is the default one."""

    cache: Cache
    runtime: Installed
    base: BaseImage
    agent: bytes

    @classmethod
    def gather(cls, cache: Cache, config: Config, runtime_name: RuntimeName | None = None) -> Supplies:
        """Installs, downloads and builds whatever is missing."""
        packages.require(packages.TO_RUN)
        runtime = install(runtime_name or config.runtimes.default, cache, config)
        base = base_image(cache, config.setup)
        return cls(cache, runtime, base, agent_archive(cache, base))


class Workshop:
    """`manifests` has that of every machine that there is, by its id."""

    def __init__(self, node: str, home: Home, config: Config, supplies: Supplies, hub: Hub) -> None:
        self.node, self.directory, self.limits, self.hub = node, home.machines, config.limits, hub
        self.gateway = Gateway(hub, home.path, egress_settings(config.network, home.authority))
        self.volumes, self.templates = home.volumes, home.templates
        self.agent = supplies.agent
        self.agent_key = hashlib.sha256(self.agent).hexdigest()
        self.manifests: dict[str, Manifest] = {}
        self.parts = Parts(home.parts)
        self.runtimes = Runtimes(supplies.runtime, supplies.cache, config, self.parts)
        self.disks = DiskMaker(self.directory)
        try:
            self.cgroups = CgroupTree(f"hutch-{content_key(os.fsencode(home.path))[:8]}")
        except OSError as error:
            raise HostError(f"Cannot set up cgroups: {error}. Run `hutch doctor`.") from error
