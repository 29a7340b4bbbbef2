"""Sandboxes of the code interpreter's image: each project's is built at its first use, and kept warm in a snapshot."""

import asyncio
import contextlib
import re

from ..host.cache import content_key
from ..host.config import Config
from ..images import base
from ..images.catalog import Images
from ..models.code import IMAGE
from ..models.errors import BuildError, ConflictError, QuotaError
from ..models.requests import BuildImage, CreateSandbox, TakeSnapshot
from . import code
from .background import Background
from .builds import Builds
from .lifecycle import Lifecycle
from .machine import Machine
from .origin import Origin, check_fit
from .origins import Origins
from .pools import Pools
from .scripts import text_of
from .snapshots.catalog import Catalog
from .snapshots.snapshot import Snapshot
from .snapshots.taking import Taking

SNAPSHOT = f"{IMAGE}-warm"
_MADE_FROM = "hutch/made-from"
_POOL_SIZE, _WARMING_SECONDS = 2, 1800
_READ_AT_START = re.compile(r"(PYTHON|IPYTHON|LD_|MPL|NPY_|LC_)\w*|\w*_NUM_THREADS|TZ|LANG")
PACKAGES = ("ipykernel", "numpy", "pandas", "matplotlib")
_DOCKERFILE = f"""\
FROM {base.NAME}
RUN pip install --quiet --no-cache-dir --retries 2 --only-binary :all: {" ".join(PACKAGES)}
"""
# Each of these loads more at its first use.
_WARM_UP = """\
import contextlib
with contextlib.suppress(ImportError):
    import numpy, pandas
    from IPython import get_ipython
    show = get_ipython().display_formatter.format
    show(pandas.DataFrame({"a": [1, 2], "b": [0.5, 1]}).groupby("a").sum().describe())
"""
_PLOT = """\
    import matplotlib.pyplot as plot
    plot.plot([0, 1])
    show(plot.gcf())
    plot.close()
"""


class Interpreters:
    def __init__(
        self,
        config: Config,
        images: Images,
        builds: Builds,
        origins: Origins,
        snapshots: Catalog,
        taking: Taking,
        lifecycle: Lifecycle,
        pools: Pools,
        background: Background,
    ) -> None:
        self._images, self._builds, self._origins, self._snapshots = images, builds, origins, snapshots
        self._taking, self._lifecycle, self._pools, self._background = taking, lifecycle, pools, background
        self._pool_size = min(config.pool.size, _POOL_SIZE)
        scripts = (text_of(__package__, name) for name in ("kernels.py", "kernel_hooks.py"))
        # A snapshot hands on its limits and its network.
        self._settings = content_key(repr(config.limits), repr(lifecycle.access.default), _WARM_UP, _PLOT, *scripts)
        pools.rehearsals.append(self._rehearse)
        self._preparing: dict[str, asyncio.Task[Snapshot]] = {}

    async def warm_start(self, project: str, request: CreateSandbox) -> CreateSandbox:
        """The same, from the snapshot if it is for the interpreter and asks for nothing that a snapshot cannot give."""
        if request.image != IMAGE:
            return request
        snapshot = self._current(project) or await asyncio.shield(self._prepared(project))
        with contextlib.suppress(ConflictError):
            check_fit(self._origins.of_snapshot(snapshot), request.runtime, request.memory, request.disk, request.cpus)
            if not request.volumes and not any(map(_READ_AT_START.fullmatch, request.env)):
                return request.model_copy(update={"image": None, "snapshot": SNAPSHOT})
        return request

    async def _rehearse(self, origin: Origin, machine: Machine) -> None:
        """gVisor maps a restored program's pages as it touches them. A microVM's is frozen until it is claimed."""
        if origin.snapshot and _MADE_FROM in origin.snapshot.tags and not origin.recipe.shape:
            await code.warm(machine.channel, _WARM_UP)

    def _prepared(self, project: str) -> asyncio.Task[Snapshot]:
        """It goes on if its caller gives up, so a retry gets further."""
        if project not in self._preparing:
            self._preparing[project] = task = self._background.start(self._prepare(project))
            task.add_done_callback(lambda _: self._preparing.pop(project))
        return self._preparing[project]

    async def _prepare(self, project: str) -> Snapshot:
        if not self._images.get(project, IMAGE):
            await self._build(project)
        earlier, tags = self._made(project), {_MADE_FROM: self._key(project)}
        request = CreateSandbox(image=IMAGE, tags=tags, ttl=_WARMING_SECONDS)
        sandbox, _ = await self._lifecycle.create(project, request, None)
        try:
            await code.warm(sandbox.channel, _WARM_UP + _PLOT)
            info, _ = await self._taking.take(sandbox, TakeSnapshot(name=SNAPSHOT, replace=True, tags=tags), None)
        finally:
            await self._lifecycle.destroy(sandbox, "the code interpreter's snapshot has been taken")
        await self._snapshots.delete(earlier)
        if not earlier:
            with contextlib.suppress(QuotaError):
                await self._pools.resize(project, SNAPSHOT, self._pool_size)
        return self._snapshots[info.id]

    async def _build(self, project: str) -> None:
        printed = ""

        async def report(text: str) -> None:
            nonlocal printed
            printed = (printed + text)[-500:]

        try:
            await self._builds.build(project, BuildImage(name=IMAGE, dockerfile=_DOCKERFILE, cache=False), report)
        except BuildError as error:
            advice = "It needs PyPI, or a mirror of it under [network]."
            raise BuildError(f"The image {IMAGE!r} could not be built. {advice}\n{error}\n{printed}".strip()) from None

    def _current(self, project: str) -> Snapshot | None:
        if not self._images.get(project, IMAGE):
            return None
        wanted = SNAPSHOT, self._key(project)
        return next((s for s in self._made(project) if (s.info.name, s.info.tags[_MADE_FROM]) == wanted), None)

    def _made(self, project: str) -> list[Snapshot]:
        return [snapshot for snapshot in self._snapshots.requested(project) if _MADE_FROM in snapshot.info.tags]

    def _key(self, project: str) -> str:
        return content_key(self._origins.of_image(project, IMAGE).edition, self._settings)
