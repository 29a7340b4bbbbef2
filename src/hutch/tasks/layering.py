"""Puts an agent's CLI on top of the image that a manifest names, and keeps the result as an image."""

from urllib.parse import urlsplit

from ..host.cache import content_key
from ..images import base
from ..models.access import NetworkRules, in_full
from ..models.errors import BuildError, HutchError
from ..models.requests import BuildImage, CreateSandbox
from . import networks
from .agents.adapter import INSTALLED, Cli
from .chores import chore
from .failure import Failure, Passing
from .retries import retrying
from .scripts import script_text
from .task import Task
from .workbench import last_lines

_GLIBC_LOADERS = ("/lib64/ld-linux-x86-64.so.2", "/lib/ld-linux-aarch64.so.1")


async def layer(task: Task, adapter: Cli) -> str:
    """The name of the image that has both."""
    kind, project, images = adapter.agent.kind, task.info.project, task.sandboxes.images
    version, below = getattr(task.settings, f"{kind}_version"), task.manifest.sandbox.image or base.NAME
    try:
        name = f"hutch-{kind}:{version}-{content_key(images.find(project, below).info.id)[:12]}"
    except HutchError as error:
        raise Failure("provisioning", error) from None

    async def build(_: int) -> None:
        package, release, directory = adapter.package(version, below != base.NAME and await _has_musl(task, below))
        registry, printed = task.settings.npm_registry, [""]
        args = {"REGISTRY": registry, "PACKAGE": package, "VERSION": release, "DIRECTORY": directory, "INTO": INSTALLED}
        lines = [f"FROM {base.NAME} AS fetch", *(f"ARG {each}" for each in args), "RUN <<'SCRIPT'"]
        lines += [script_text("install.py"), "SCRIPT", f"FROM {below}", f"COPY --from=fetch {INSTALLED} {INSTALLED}"]
        rules = in_full(task.sandboxes.lifecycle.access.default)
        network = NetworkRules(allow=[*rules["allow"], urlsplit(registry).netloc])

        async def report(text: str) -> None:
            printed[0] = (printed[0] + text)[-2000:]

        try:
            request = BuildImage(name=name, dockerfile="\n".join(lines), args=args, network=network)
            await task.sandboxes.builds.build_under_way(project, request, report)
        except (HutchError, OSError) as error:
            why = f"{last_lines(printed[0], 1)} ({error})" if isinstance(error, BuildError) else error
            raise Passing(
                "provisioning", f"{package} {release} could not be installed from {registry}: {why}"
            ) from None

    async with task.facilities.layering[name]:
        if not images.get(project, name):
            task.log.note("installing", f"{kind} {version} onto the image {below}; later tasks find it there")
            await retrying(task, "agent_install", task.settings.retries.provision, build)
    return name


async def _has_musl(task: Task, image: str) -> bool:
    async with chore(task, "provisioning", "probe", CreateSandbox(image=image, network=networks.NONE)) as bench:
        return await bench.exists("/etc/alpine-release") or not any([await bench.exists(p) for p in _GLIBC_LOADERS])
